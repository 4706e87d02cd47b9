"""Inference with fixed shapes, which never asks the device for a value. A CUDA graph can replay only such a pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor

from network_files.det_utils import check_scores


class NotFixed(Exception):
    """The model cannot make this pass with fixed shapes."""


@dataclass
class FixedPass:
    assumptions: list[Tensor] = field(default_factory=list)  # its result is right only if all of them are true


_current: ContextVar[FixedPass | None] = ContextVar("fixed_pass", default=None)


@contextmanager
def fixed_shapes() -> Iterator[FixedPass]:
    fixed = FixedPass()
    token = _current.set(fixed)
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


def all_true(condition: Tensor) -> bool:
    """Return `bool(condition.all())`. A fixed pass assumes True, and is done again eagerly if that was wrong."""
    if shapes_are_fixed():
        _current.get().assumptions.append(condition.all())  # type: ignore[union-attr]
        return True
    return bool(condition.all())


def check_finite(scores: Tensor) -> None:
    """Do what `check_scores` does. A fixed pass leaves the error to the eager pass that then follows it."""
    if shapes_are_fixed():
        all_true(scores >= 0)
    else:
        check_scores(scores)


def true_entries(valid: Tensor) -> tuple[Tensor, ...]:
    """Return the rows and columns of an [N, B] mask's true entries. A fixed pass takes all, for the caller to mask."""
    if not shapes_are_fixed():
        return valid.nonzero(as_tuple=True)
    index = torch.arange(valid.numel(), device=valid.device)
    return index // valid.shape[1], index % valid.shape[1]
