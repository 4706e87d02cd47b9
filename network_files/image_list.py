"""A batch of images of different sizes, as one tensor."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from network_files.tensors import upload


@dataclass
class ImageList:
    tensors: Tensor  # [N, 3, H, W], padded with zeros right and below
    image_sizes: list[tuple[int, int]]  # each image's height and width without the padding

    def to(self, device: torch.device | str) -> "ImageList":
        return ImageList(self.tensors.to(device), self.image_sizes)

    @cached_property
    def limits(self) -> Tensor:
        """The [N, 4] limits are the largest x1, y1, x2, y2 inside each image."""
        return upload([(width, height, width, height) for height, width in self.image_sizes], self.tensors.device)
