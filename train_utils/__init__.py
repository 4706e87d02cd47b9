"""Batches and augmentation, the training loop, distribution and evaluation."""

import importlib
from typing import TYPE_CHECKING, Any

from train_utils.recipe import Recipe

if TYPE_CHECKING:
    from train_utils.batches import GroupedBatchSampler, create_aspect_ratio_groups
    from train_utils.train_eval_utils import evaluate, train_one_epoch

__all__ = ["GroupedBatchSampler", "Recipe", "create_aspect_ratio_groups", "evaluate", "train_one_epoch"]

_HOMES = {
    "GroupedBatchSampler": "batches",
    "create_aspect_ratio_groups": "batches",
    "evaluate": "train_eval_utils",
    "train_one_epoch": "train_eval_utils",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the commands that need no torch start at once."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
