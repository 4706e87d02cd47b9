"""Everything that decides how a model is trained."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from train_utils.schedule import Schedule
from train_utils.transforms import Compose, RandomHorizontalFlip, RandomZoom, Transform


@dataclass(frozen=True)
class Recipe:
    schedule: Schedule
    lr: float
    wd: float
    batch_size: int  # the most images in one forward pass
    total_batch: int  # images an update, over all passes and processes
    optimizer: Literal["sgd", "adamw"] = "sgd"
    momentum: float = 0.9
    backbone_lr_factor: float = 1
    frozen: tuple[str, ...] = ()  # the backbone's layers that never learn
    aspect_ratio_group_factor: int = 3
    augment: bool = False  # more than flips
    average: bool = False  # score and keep a moving average of the weights
    share_box_regression: bool = False  # every class's box regressor learns from the objects of all classes
    keep_epochs: int | None = 0  # how many of the last epochs keep a file of their own; None is all
    time_limit: float | None = None  # minutes
    open_ended: bool = False  # only the time limit ends the run, however many epochs fit
    patience: int | None = None
    sync_bn: bool = False
    seed: int = 0

    def transform(self) -> Transform:
        return Compose([RandomZoom(), RandomHorizontalFlip()]) if self.augment else RandomHorizontalFlip()

    def make_optimizer(self, model: nn.Module, body: nn.Module) -> torch.optim.Optimizer:
        """Freezes the `frozen` layers of `body`. The first group of parameters is the heads', the second the body's."""
        model.requires_grad_(True)
        for name in self.frozen:
            body.get_submodule(name).requires_grad_(False)
        in_body = set(body.parameters())
        groups = [
            {"params": [p for p in model.parameters() if p not in in_body], "lr_factor": 1},
            {"params": [p for p in body.parameters() if p.requires_grad], "lr_factor": self.backbone_lr_factor},
        ]
        if self.optimizer == "sgd":
            return torch.optim.SGD(groups, self.lr, self.momentum, weight_decay=self.wd, fused=True)
        return torch.optim.AdamW(groups, self.lr, (self.momentum, 0.999), weight_decay=self.wd, fused=True)
