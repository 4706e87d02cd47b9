"""Data augmentation. A transform is `(image, target) -> (image, target)`, and leaves its inputs unchanged.

They take PIL images or tensors, and mix freely with torchvision's v2 transforms.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2
from torchvision.transforms.functional import to_tensor
from torchvision.transforms.v2 import functional as F
from torchvision.tv_tensors import BoundingBoxes

from network_files import cached_features
from network_files.boxes import area, sides

Target = dict[str, Any]
Transform = Callable[[Any, Target], tuple[Any, Target]]


def corners(target: Target) -> Tensor:
    """Return a copy of a target's boxes as [G, 4] x1, y1, x2, y2, whatever format a `BoundingBoxes` has."""
    boxes = target["boxes"]
    boxes = F.convert_bounding_box_format(boxes, new_format="XYXY") if isinstance(boxes, BoundingBoxes) else boxes
    return torch.as_tensor(boxes).as_subclass(Tensor).to(torch.float32, copy=True).reshape(-1, 4)


def on_canvas(target: Target, size: Sequence[int]) -> Target:
    """Give a target's boxes their image's height and width, without which v2 transforms do not move them."""
    boxes = BoundingBoxes(corners(target), format="XYXY", canvas_size=tuple(size))
    return target | {"boxes": boxes} | ({"labels": torch.as_tensor(target["labels"])} if "labels" in target else {})


def select(target: Target, kept: Tensor) -> Target:
    """Keep some of a target's objects."""
    per_object = [key for key, value in target.items() if getattr(value, "shape", ())[:1] == kept.shape]
    return target | {key: target[key][kept] for key in per_object if key != "image_id"}


def _moved(target: Target, affine: cached_features.Affine) -> Target:
    """Move cached features with their image. `affine` turns a place in the new image into that in the old one."""
    cached = target.get(cached_features.KEY)
    return target | {cached_features.KEY: cached.through(affine)} if cached else target


@dataclass
class Compose:
    """Applies `transforms` in order, each to the image and the target."""

    transforms: Sequence[Transform]

    def __call__(self, image: Any, target: Target) -> tuple[Any, Target]:
        for transform in self.transforms:
            image, target = transform(image, target)
        return image, target


@dataclass
class ToTensor:
    """A PIL image -> [3, H, W] floats in 0..1."""

    def __call__(self, image: Image.Image, target: Target) -> tuple[Tensor, Target]:
        return to_tensor(image), target


@dataclass
class RandomHorizontalFlip:
    """Mirrors the image and its boxes left to right, with probability `prob`."""

    prob: float = 0.5

    def __call__(self, image: Any, target: Target) -> tuple[Any, Target]:
        if random.random() >= self.prob:
            return image, target
        return v2.RandomHorizontalFlip(1)(image, on_canvas(_moved(target, ((-1, 0, 0), (0, 1, 0))), F.get_size(image)))


@dataclass
class RandomVerticalFlip:
    """Mirrors the image and its boxes top to bottom, with probability `prob`."""

    prob: float = 0.5

    def __call__(self, image: Any, target: Target) -> tuple[Any, Target]:
        if torch.rand(1) >= self.prob:
            return image, target
        return v2.RandomVerticalFlip(1)(image, on_canvas(_moved(target, ((1, 0, 0), (0, -1, 0))), F.get_size(image)))


@dataclass
class RandomRotation90:
    """Rotates by 0, 90, 180 or 270 degrees, for images that look the same when rotated, such as aerial photos."""

    def __call__(self, image: Any, target: Target) -> tuple[Any, Target]:
        for _ in range(random.randrange(4)):
            width, (x1, y1, x2, y2) = F.get_size(image)[1], target["boxes"].unbind(1)
            image = image.rot90(1, (1, 2)) if isinstance(image, Tensor) else image.transpose(Image.Transpose.ROTATE_90)
            target = on_canvas(target | {"boxes": torch.stack([y1, width - x2, y2, width - x1], 1)}, F.get_size(image))
            target = _moved(target, ((0, -1, 0), (1, 0, 0)))
        return image, target


@dataclass
class RandomZoom:
    """Crops or pads to a random window of `closest` to `furthest` times the image's size (scale jitter).

    The model scales whatever it is given to one size, so a small window enlarges the objects and a large one, grey
    around the picture, shrinks them. A box that the window cuts to less than `min_visible` of its area is dropped.
    """

    closest: float = 0.75
    furthest: float = 1.15
    min_visible: float = 0.25

    def __call__(self, image: Any, target: Target) -> tuple[Any, Target]:
        picture = F.to_pil_image(image) if isinstance(image, Tensor) else image
        scale = self.closest * (self.furthest / self.closest) ** random.random()
        width, height = (max(1, round(side * scale)) for side in picture.size)
        left, top = (round(random.random() * room) for room in (picture.width - width, picture.height - height))
        moved = target["boxes"] - torch.tensor([left, top, left, top])
        boxes = torch.minimum(moved.clamp(min=0), torch.tensor([width, height, width, height]))
        kept = (area(boxes) >= self.min_visible * area(moved)) & (sides(boxes) > 0).all(dim=1)
        if len(kept) and not kept.any():
            return image, target
        window = Image.new("RGB", (width, height), (124, 116, 104))  # ImageNet's mean
        window.paste(picture, (-left, -top))
        target = on_canvas(select(target | {"boxes": boxes, "area": area(boxes)}, kept), (height, width))
        x, y = width / picture.width, height / picture.height
        target = _moved(target, ((x, 0, x - 1 + 2 * left / picture.width), (0, y, y - 1 + 2 * top / picture.height)))
        return to_tensor(window) if isinstance(image, Tensor) else window, target


def augmentation(names: Sequence[str]) -> Compose:
    """Build the transforms that --augment names."""
    known: dict[str, Transform] = {
        "zoom": RandomZoom(),
        "hflip": RandomHorizontalFlip(),
        "vflip": RandomVerticalFlip(),
        "rot90": RandomRotation90(),
        "color": v2.ColorJitter(brightness=0.3, contrast=0.3, saturation=0.3),
    }
    return Compose([transform for name, transform in known.items() if name in names])
