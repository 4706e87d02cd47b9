"""Quicker ways to compute the very same layers. Nothing here is needed to understand the detector."""
