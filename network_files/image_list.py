"""A batch of images of different sizes, as one tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class ImageList:
    tensors: Tensor  # [N, 3, H, W], padded with zeros right and below
    image_sizes: list[tuple[int, int]]  # each image's height and width without the padding

    def to(self, device: torch.device | str) -> "ImageList":
        return ImageList(self.tensors.to(device), self.image_sizes)

    def limits(self) -> Tensor:
        """[N, 4]: the largest x1, y1, x2, y2 inside each image."""
        return constant([(width, height, width, height) for height, width in self.image_sizes], self.tensors.device)


def constant(values: Sequence[object], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Equals `torch.tensor(values, device=device)`, which would wait for the GPU to finish all its work."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)
