"""Inference with fixed shapes: the model's own code, run so that it never asks the device for a value.

A CUDA graph can replay only such a pass. The places that would ask, and what they do there, are all in this file.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor


class NotFixed(Exception):
    """The model cannot make this pass with fixed shapes."""


@dataclass
class FixedPass:
    assumptions: list[Tensor] = field(default_factory=list)  # its result is right only if all of them are true
    constants: list[Tensor] = field(default_factory=list)  # which must live as long as its graph


_current: ContextVar[FixedPass | None] = ContextVar("fixed_pass", default=None)


@contextmanager
def fixed_shapes() -> Iterator[FixedPass]:
    token = _current.set(fixed := FixedPass())
    try:
        yield fixed
    finally:
        _current.reset(token)


def shapes_are_fixed() -> bool:
    return not torch.compiler.is_compiling() and _current.get() is not None


def refuse_fixed_shapes(cause: str) -> None:
    """Stop a pass with fixed shapes, before an operation whose result has a shape that depends on the image."""
    if shapes_are_fixed():
        raise NotFixed(cause)


def holds(condition: Tensor) -> bool:
    """`bool(condition.all())`. A fixed pass assumes that it does, and is done again eagerly if it did not."""
    if shapes_are_fixed():
        _current.get().assumptions.append(condition.all())  # type: ignore[union-attr]
        return True
    return bool(condition.all())


def entries(valid: Tensor) -> tuple[Tensor, ...]:
    """The rows and the columns of an [N, B] mask's true entries. A fixed pass takes all, and the caller masks them."""
    if not shapes_are_fixed():
        return valid.nonzero(as_tuple=True)
    index = torch.arange(valid.numel(), device=valid.device)
    return index // valid.shape[1], index % valid.shape[1]


def upload(values: Sequence[object], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Equals `torch.tensor(values, device=device)`, which would wait for the GPU to finish all its work."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def constant(values: tuple[object, ...], like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """`upload` to the device of `like`, only once, for values that depend on no image. Never change the result."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(like) is not Tensor:
        return upload(values, like.device, dtype)
    tensor = _uploaded(values, like.device, dtype)
    if fixed := _current.get():
        fixed.constants.append(tensor)
    return tensor


@lru_cache(maxsize=1024)
@torch.inference_mode(False)  # training may use it next
def _uploaded(values: tuple[object, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    return upload(values, device, dtype)
