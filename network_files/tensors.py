"""Small tensors made from Python numbers. `torch.tensor(values, device=gpu)` would wait for all the GPU's work."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor


def upload(values: Sequence[object], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Make a tensor of `values` on `device`."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def constant(values: tuple[object, ...], like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Make a tensor of `values` on the device of `like`, only once. The result is shared, so never change it."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(like) is not Tensor:
        return upload(values, like.device, dtype)
    return _uploaded(values, like.device, dtype)


@cache  # without a limit, since a CUDA graph may read any of them
@torch.inference_mode(False)  # training may use it next
def _uploaded(values: tuple[object, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    return upload(values, device, dtype)
