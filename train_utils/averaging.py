"""A moving average of the weights, which evens out their jitter while the learning rate is high."""

import copy
from typing import Generic, TypeVar

from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

MAX_DECAY = 0.9995
MEMORY = 0.1  # the average spans about this share of the steps so far, so short runs need no setting of their own


M = TypeVar("M", bound=nn.Module)


class WeightAverage(Generic[M]):
    def __init__(self, model: M) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        live = {id(buffer) for norm in live_norms(model) for buffer in norm.buffers()}
        pairs = zip(self.model.state_dict().values(), model.state_dict(keep_vars=True).values(), strict=True)
        moving = [
            (ours, theirs.detach())
            for ours, theirs in pairs
            if theirs.requires_grad or (id(theirs) in live and theirs.is_floating_point())
        ]
        self._averages, self._sources = ([pair[side] for pair in moving] for side in (0, 1))

    def update(self, step: int, lr_factor: float) -> None:
        """The span shrinks with the rate: once that has decayed, an average would only lag behind."""
        decay = min(MAX_DECAY, 1 - 1 / (1 + MEMORY * step * lr_factor))
        get_ema_multi_avg_fn(decay)(self._averages, self._sources, None)


def live_norms(model: nn.Module) -> list[nn.Module]:
    """The layers whose statistics follow the training batches."""
    return [module for module in model.modules() if getattr(module, "track_running_stats", False)]
