"""The data set class, under its classic module name."""

from train_utils.dataset import VOCDataSet

__all__ = ["VOCDataSet"]
