"""Batches and augmentation, the training loop, distribution, checkpoints and evaluation."""
