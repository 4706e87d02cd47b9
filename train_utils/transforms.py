"""Changes to an image and its target together: `(image, target) -> (image, target)`, leaving the originals alone.

They draw from Python's `random`, which training seeds for every image of every epoch.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import functional as F

from network_files.boxes import area, sides

Target = dict[str, Tensor]
Transform = Callable[[Any, Target], tuple[Any, Target]]


@dataclass
class Compose:
    transforms: Sequence[Transform]

    def __call__(self, image: Any, target: Target) -> tuple[Any, Target]:
        for transform in self.transforms:
            image, target = transform(image, target)
        return image, target


class ToTensor:
    """A PIL image -> [3, H, W] floats in 0..1."""

    def __call__(self, image: Image.Image, target: Target) -> tuple[Tensor, Target]:
        return F.to_tensor(image), target


@dataclass
class RandomHorizontalFlip:
    """For a tensor or a PIL image."""

    prob: float = 0.5

    def __call__(self, image: Any, target: Target) -> tuple[Any, Target]:
        if random.random() >= self.prob:
            return image, target
        width = F.get_image_size(image)[0]
        x1, y1, x2, y2 = target["boxes"].unbind(1)
        return F.hflip(image), target | {"boxes": torch.stack([width - x2, y1, width - x1, y2], dim=1)}


@dataclass
class RandomZoom:
    """Look at a PIL image through a window of its own shape, from `closest` to `furthest` times its size.

    The model scales whatever it is given to one size, so a small window enlarges the objects and a large one, grey
    around the picture, shrinks them. A box that the window cuts to less than `min_visible` of its area is dropped.
    """

    closest: float = 0.75
    furthest: float = 1.15
    min_visible: float = 0.25

    def __call__(self, image: Image.Image, target: Target) -> tuple[Image.Image, Target]:
        scale = self.closest * (self.furthest / self.closest) ** random.random()
        width, height = (max(1, round(side * scale)) for side in image.size)
        left, top = round(random.random() * (image.width - width)), round(random.random() * (image.height - height))
        moved = target["boxes"] - torch.tensor([left, top, left, top])
        boxes = torch.minimum(moved.clamp(min=0), torch.tensor([width, height, width, height]))
        kept = (area(boxes) >= self.min_visible * area(moved)) & (sides(boxes) > 0).all(dim=1)
        if len(kept) and not kept.any():
            return image, target
        window = Image.new("RGB", (width, height), (124, 116, 104))  # ImageNet's mean
        window.paste(image, (-left, -top))
        changed = target | {"boxes": boxes, "area": area(boxes)}
        return window, {key: value if key == "image_id" else value[kept] for key, value in changed.items()}
