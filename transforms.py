"""The (image, target) transforms, under their classic module name."""

from train_utils.transforms import Compose, RandomHorizontalFlip, ToTensor

__all__ = ["Compose", "RandomHorizontalFlip", "ToTensor"]
