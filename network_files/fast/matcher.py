"""The matcher's overlaps by a Triton kernel, which never holds the IoU of all pairs in memory."""

from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from network_files import det_utils
from network_files.det_utils import Matcher
from network_files.fast.edits import is_unedited
from network_files.fast.guard import Accelerated, fast_paths_allowed
from network_files.fast.trial import Trial

Overlaps = tuple[Tensor, Tensor, Tensor]
TRIAL: Trial[Overlaps] = Trial("matcher", "The Triton kernel for matching", lambda a, b: all(map(torch.equal, a, b)))


class AcceleratedMatcher(Accelerated, Matcher):
    def best_overlaps(self, targets: Tensor, candidates: Tensor) -> Overlaps:
        def by_kernel() -> Overlaps:
            return import_module("network_files.fast.kernels").best_overlaps(targets, candidates, self.keep_best)

        plain = partial(super().best_overlaps, targets, candidates)
        suits = fast_paths_allowed() and candidates.dtype == torch.float32
        if not (suits and is_unedited(Matcher.best_overlaps, det_utils.pairwise_iou)):
            return plain()
        return TRIAL.run(by_kernel, plain, targets, (*targets.shape[:2], candidates.shape[-2], self.keep_best))
