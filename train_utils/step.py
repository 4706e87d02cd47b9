"""One update of the weights."""

import gc
import inspect
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from train_utils.distributed import Group
from train_utils.ema import statistics
from train_utils.loader import Batch
from train_utils.precision import autocast

# Each process keeps its own batch-norm statistics until an evaluation. Newer releases have renamed the argument.
_IS_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_NO_BUFFER_SYNC: dict[str, Any] = {"forward_sync_buffers" if _IS_RENAMED else "broadcast_buffers": False}


class Outcome(NamedTuple):
    """The same in every process."""

    losses: dict[str, float]
    finite: bool  # if not, the step has changed nothing
    signals: dict[str, float]  # what the processes wanted to tell each other, summed


class Trainer:
    """A model that returns a dict of losses, with its optimiser. An enabled `scaler` turns on mixed precision."""

    def __init__(self, model: nn.Module, optimizer: Any, group: Group, scaler: torch.GradScaler | None = None) -> None:
        self.model, self.optimizer, self.group = model, optimizer, group
        self.scaler = scaler or torch.GradScaler(group.device.type, enabled=False)
        self._parameters, self._statistics = list(model.parameters()), [b.view(-1) for b in statistics(model)]
        self._learning: list[bool] = []
        self._wrapped = model

    def step(self, batches: Sequence[Batch], signals: Mapping[str, float]) -> Outcome:
        """Accumulate the gradient over this process's `batches` and over the processes, and update if all is finite.

        The signal "veto", from any process, prevents the update.
        """
        model, before = self._distributed(), self._statistics_now()
        totals: dict[str, Tensor] = {}
        self.optimizer.zero_grad()
        for batch in batches:
            more_to_come = batch is not batches[-1] and isinstance(model, DistributedDataParallel)
            with model.no_sync() if more_to_come else nullcontext():
                losses = self._backward(model, batch)
            shares = torch.stack(list(losses.values())) * batch.part.share
            totals |= {name: totals.get(name, 0) + share for name, share in zip(losses, shares, strict=True)}
        self.scaler.unscale_(self.optimizer)

        outcome, is_sound = self._agree(totals, signals)
        if is_sound:
            self.optimizer.step()
        if self._statistics and not (is_sound and all(batch.part.indices for batch in batches)):
            torch._foreach_copy_(self._statistics, before.split([len(buffer) for buffer in self._statistics]))
        self.scaler.update()
        self.optimizer.zero_grad()
        return outcome

    def _backward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Add the gradient of the batch's share of the summed losses to the parameters', and return the losses."""
        with autocast(self.group.device, self.scaler.is_enabled()):
            losses = model(batch.images, batch.targets)
        losses = {name: loss.float().reshape(()) for name, loss in losses.items()}
        share = batch.part.share * self.group.size  # DDP takes the mean over the processes
        self.scaler.scale(torch.stack(list(losses.values())).sum() * share).backward()
        return {name: loss.detach() for name, loss in losses.items()}

    def _agree(self, losses: Mapping[str, Tensor], signals: Mapping[str, float]) -> tuple[Outcome, bool]:
        """All that the host must know comes back in one transfer, and all processes decide on the same numbers."""
        gradient = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        extra = torch.tensor(list(signals.values()), dtype=torch.float32)
        extra = extra.to(self.group.device, non_blocking=self.group.device.type == "cuda")
        own = torch.cat([torch.stack([gradient, self._statistics_now().sum(), *losses.values()]), extra])
        gradient_size, *values = self.group.sum(own).tolist()
        summed = dict(zip(signals, values[1 + len(losses) :], strict=True))
        forward_finite = math.isfinite(sum(values)) and not summed.get("veto")
        # In float16 an overflowing gradient is how the scaler finds its scale; but not once there is none left.
        finite = forward_finite and (math.isfinite(gradient_size) or self.scaler.get_scale() > 1)
        outcome = Outcome(dict(zip(losses, values[1:], strict=False)), finite, summed)
        return outcome, finite and math.isfinite(gradient_size)

    def _statistics_now(self) -> Tensor:
        return torch.cat(self._statistics) if self._statistics else torch.zeros(1, device=self.group.device)

    def _distributed(self) -> Any:
        """DDP fixes at its start which parameters learn, so it is set up again when layers thaw."""
        learning = [parameter.requires_grad for parameter in self._parameters]
        if self.group.size > 1 and learning != self._learning and not isinstance(self.model, DistributedDataParallel):
            self._learning, self._wrapped = learning, self.model  # the old wrapper's hooks go first
            gc.collect()
            devices = [self.group.device] if self.group.device.type == "cuda" else None
            self._wrapped = DistributedDataParallel(self.model, devices, **_NO_BUFFER_SYNC)
        return self._wrapped
