"""Faster R-CNN for PyTorch."""
