"""Decoding images, and drawing on them."""
