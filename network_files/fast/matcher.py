"""The matcher's overlaps by a Triton kernel, which never holds the IoU of all pairs in memory."""

from collections.abc import Callable
from importlib import import_module

import torch
from torch import Tensor

from backbone.fast.trial import Trial

Overlaps = tuple[Tensor, Tensor, Tensor]
TRIAL: Trial[Overlaps] = Trial("matcher", "The Triton kernel for matching", lambda a, b: all(map(torch.equal, a, b)))


def quickest_overlaps(targets: Tensor, candidates: Tensor, keep_best: bool, plain: Callable[[], Overlaps]) -> Overlaps:
    """Equals `plain()`."""

    def by_kernel() -> Overlaps:
        return import_module("network_files.fast.kernels").best_overlaps(targets, candidates, keep_best)

    sizes = (*targets.shape[:2], candidates.shape[-2], keep_best)
    return TRIAL.run(by_kernel, plain, targets, sizes) if candidates.dtype == torch.float32 else plain()
