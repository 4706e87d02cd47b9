"""The (image, target) transforms, under their classic module name. Their code is in train_utils/transforms.py."""

from train_utils.transforms import (
    Compose,
    RandomHorizontalFlip,
    RandomRotation90,
    RandomVerticalFlip,
    RandomZoom,
    ToTensor,
)

__all__ = ["Compose", "RandomHorizontalFlip", "RandomRotation90", "RandomVerticalFlip", "RandomZoom", "ToTensor"]
