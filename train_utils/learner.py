"""A model with what trains it: the optimiser, the schedule's settings for each step, and the average of its weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from data_utils.errors import UserError
from network_files import FasterRCNNBase
from train_utils.averaging import WeightAverage
from train_utils.batches import seed_for
from train_utils.distributed import Group
from train_utils.loading import Batch
from train_utils.recipe import Recipe
from train_utils.step import Outcome, Stepper

COMPILED_PADDING = 128  # each new padded shape costs a compilation, so there must be few


class Learner:
    def __init__(self, model: FasterRCNNBase, recipe: Recipe, group: Group, amp: bool, compiled: bool = False) -> None:
        if recipe.sync_bn and group.size > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(model)
        self.model = model.to(group.device).train()
        self.recipe, self.group, self.compiled = recipe, group, compiled
        self.optimizer = recipe.make_optimizer(model, body_of(model))
        self.average = WeightAverage(model) if recipe.average else None
        if recipe.share_box_regression:
            for parameter in model.roi_heads.box_predictor.get_submodule("bbox_pred").parameters():
                parameter.register_hook(_summed_over_classes)
        self.stepper = Stepper(model, self.optimizer, group, amp)
        if compiled:  # the dense parts; the shapes of the rest depend on the data
            model.backbone.compile()
            model.rpn.head.compile()

    @property
    def detector(self) -> FasterRCNNBase:
        """The model that is scored, and that a checkpoint predicts with."""
        return self.average.model if self.average else self.model

    @property
    def lr(self) -> float:
        return self.optimizer.param_groups[0]["lr"]

    def step(self, batches: Sequence[Batch], step: int, position: float, signals: Mapping[str, float]) -> Outcome:
        schedule = self.recipe.schedule
        lr_factor = schedule.lr_factor(position, step)
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.lr * group["lr_factor"] * lr_factor
        for parameter in self.optimizer.param_groups[1]["params"]:
            parameter.requires_grad_(position >= schedule.frozen_until)
        # A seed a step: the random state is then no more than the step's number, whatever happened in between.
        torch.manual_seed(seed_for(self.recipe.seed, step, self.group.rank, 0))
        with self._input_size(step, schedule.size_factor(position, passes=batches[0].part.epoch)):
            outcome = self.stepper(batches, signals)
        if self.average and outcome.finite:
            self.average.update(step, lr_factor)
        return outcome

    @contextmanager
    def _input_size(self, step: int, factor: float) -> Iterator[None]:
        transform = self.model.transform
        usual = transform.min_size, transform.max_size, transform.size_divisible
        if self.recipe.augment:  # one size for the whole batch, so that no pixel is spent on padding
            full = transform.min_size[seed_for(self.recipe.seed, step, 0, 1) % len(transform.min_size)]
            size = full if factor == 1 else min(full, max(1, round(full * factor / 32)) * 32)
            transform.min_size, transform.max_size = (size,), round(transform.max_size * size / full)
        if self.compiled:
            transform.size_divisible = COMPILED_PADDING
        try:
            yield
        finally:
            transform.min_size, transform.max_size, transform.size_divisible = usual

    def state_dict(self) -> dict[str, Any]:
        if not torch.stack([parameter.isfinite().all() for parameter in self.model.parameters()]).all():
            raise UserError("The weights have overflowed, and were not saved. Start again with a lower --lr.")
        return {
            "model": self.detector.state_dict(),
            "training_weights": self.model.state_dict() if self.average else None,
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.stepper.scaler.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.detector.load_state_dict(state["model"])
        if self.average:
            self.model.load_state_dict(state["training_weights"])
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.stepper.scaler.load_state_dict(state["scaler"])


def _summed_over_classes(gradient: Tensor) -> Tensor:
    """[classes * 4, ...]: fitting a box is much the same skill for every class, and a rare one gets few lessons."""
    by_class = gradient.unflatten(0, (-1, 4))
    return by_class.sum(dim=0).expand_as(by_class).flatten(0, 1)


def body_of(model: FasterRCNNBase) -> nn.Module:
    """The part of the backbone that ImageNet weights cover: all of it but the pyramid."""
    return getattr(model.backbone, "body", model.backbone)
