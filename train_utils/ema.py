"""An exponential moving average (EMA) of the weights, which evens out their jitter while the learning rate is high."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

MAX_DECAY = 0.9995
MEMORY = 0.1  # the average spans about this share of the steps so far, so short runs need no setting of their own


class EMA:
    """Averages a model's weights. It holds tensors and no second model, since not every model can be copied."""

    def __init__(self, model: nn.Module, enabled: bool = True) -> None:
        moving: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        moving += [buffer for buffer in statistics(model) if buffer.is_floating_point()]
        self.weights = [tensor.detach() for tensor in moving if enabled]
        self.averages = [tensor.clone() for tensor in self.weights]

    def update(self, step: int, lr_factor: float) -> None:
        """Move the averages towards the weights.

        Their span shrinks with the learning rate, or they would only lag behind.
        """
        if self.weights:
            decay = min(MAX_DECAY, 1 - 1 / (1 + MEMORY * step * lr_factor))
            get_ema_multi_avg_fn(decay)(self.averages, self.weights, None)

    @torch.no_grad()
    def swap(self) -> None:
        for weight, average in zip(self.weights, self.averages, strict=True):
            kept = weight.clone()
            weight.copy_(average)
            average.copy_(kept)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged weights for a while."""
        self.swap()
        try:
            yield
        finally:
            self.swap()


def statistics(model: nn.Module) -> list[Tensor]:
    """List the buffers of the batch norms that follow the training batches."""
    return [b for module in model.modules() if getattr(module, "track_running_stats", False) for b in module.buffers()]
