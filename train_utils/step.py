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


class Signals(NamedTuple):
    """What the processes tell each other with a step. Each sets its own, and all get back the sums."""

    stop: float = 0  # a callback wants the run to end
    interrupted: float = 0  # by Ctrl-C
    share: float = 0  # of the remaining schedule that this step covers, under a time limit
    lost_data: float = 0  # images could not be loaded, which prevents the update


class Outcome(NamedTuple):
    """The result of a step, which is the same in every process."""

    losses: dict[str, float]
    finite: bool  # if not, the step has changed nothing
    signals: Signals


class Trainer:
    """A model that returns a dict of losses, with its optimiser. An enabled `scaler` turns on mixed precision."""

    def __init__(self, model: nn.Module, optimizer: Any, group: Group, scaler: torch.GradScaler | None = None) -> None:
        self.model, self.optimizer, self.group = model, optimizer, group
        self.scaler = scaler or torch.GradScaler(group.device.type, enabled=False)
        self._parameters, self._statistics = list(model.parameters()), [b.view(-1) for b in statistics(model)]
        self._learning: list[bool] = []
        self._wrapped = model

    def step(self, batches: Sequence[Batch], signals: Signals = Signals()) -> Outcome:  # noqa: B008
        """Accumulate the gradient over `batches` and over the processes, and update the weights if all is finite."""
        model = self._distributed()
        statistics_before = self._statistics_now()
        totals: dict[str, Tensor] = {}
        self.optimizer.zero_grad()
        for batch in batches:
            more_to_come = batch is not batches[-1] and isinstance(model, DistributedDataParallel)
            with model.no_sync() if more_to_come else nullcontext():
                with autocast(self.group.device, self.scaler.is_enabled()):
                    loss_dict = model(batch.images, batch.targets)
                losses = torch.stack([loss.float().reshape(()) for loss in loss_dict.values()])
                share = batch.part.share * self.group.size  # DDP takes the mean over the processes
                self.scaler.scale(losses.sum() * share).backward()
            for name, loss in zip(loss_dict, losses.detach() * batch.part.share, strict=True):
                totals[name] = totals.get(name, 0) + loss
        self.scaler.unscale_(self.optimizer)

        outcome, is_sound = self._agree(totals, signals)
        if is_sound:
            self.optimizer.step()
        had_blanks = not all(batch.part.indices for batch in batches)
        if had_blanks or not is_sound:
            self._restore_statistics(statistics_before)
        self.scaler.update()
        self.optimizer.zero_grad()
        return outcome

    def _agree(self, losses: Mapping[str, Tensor], signals: Signals) -> tuple[Outcome, bool]:
        """Sum the losses and signals over the processes, in one transfer. Also returns whether to update."""
        gradient = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        extra = torch.tensor(signals, dtype=torch.float32)
        extra = extra.to(self.group.device, non_blocking=self.group.device.type == "cuda")
        own = torch.cat([torch.stack([gradient, self._statistics_now().sum(), *losses.values()]), extra])
        gradient_size, *values = self.group.sum(own).tolist()
        summed = Signals(*values[1 + len(losses) :])
        forward_finite = math.isfinite(sum(values)) and not summed.lost_data
        # In float16 an overflowing gradient is how the scaler finds its scale; but not once there is none left.
        finite = forward_finite and (math.isfinite(gradient_size) or self.scaler.get_scale() > 1)
        outcome = Outcome(dict(zip(losses, values[1:], strict=False)), finite, summed)
        return outcome, finite and math.isfinite(gradient_size)

    def _statistics_now(self) -> Tensor:
        return torch.cat(self._statistics) if self._statistics else torch.zeros(1, device=self.group.device)

    def _restore_statistics(self, saved: Tensor) -> None:
        """Undo what a step's batches did to the batch norms' running statistics."""
        if self._statistics:
            for buffer, values in zip(self._statistics, saved.split([*map(len, self._statistics)]), strict=True):
                buffer.copy_(values)

    def _distributed(self) -> Any:
        """Wrap the model for several processes. DDP fixes which parameters learn, so thawing wraps it anew."""
        learning = [parameter.requires_grad for parameter in self._parameters]
        if self.group.size > 1 and learning != self._learning and not isinstance(self.model, DistributedDataParallel):
            self._learning, self._wrapped = learning, self.model  # the old wrapper's hooks go first
            gc.collect()
            devices = [self.group.device] if self.group.device.type == "cuda" else None
            self._wrapped = DistributedDataParallel(self.model, devices, **_NO_BUFFER_SYNC)
        return self._wrapped
