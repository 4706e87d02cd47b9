"""Feature maps as tables with a row a pixel, and cheap memory for them."""

import numpy as np
import torch
from torch import Tensor


def rows(feature_map: Tensor) -> Tensor:
    """[N, C, H, W] -> [N * H * W, C]: a view if the map is channels-last, else a copy."""
    return feature_map.permute(0, 2, 3, 1).reshape(-1, feature_map.shape[1]).contiguous()


def empty_map(count: int, channels: int, height: int, width: int) -> Tensor:
    """Equals a channels-last float32 `torch.empty` on the CPU.

    A large block comes fresh from the system each time, and faulting its pages in can cost more than the convolution
    that fills it. NumPy asks for huge pages, which makes that several times cheaper; torch does not.
    """
    return torch.from_numpy(np.empty((count, height, width, channels), np.float32).transpose(0, 3, 1, 2))
