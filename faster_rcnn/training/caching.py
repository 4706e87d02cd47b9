"""When a run takes its ViT's features from the cache, and filling that before the first step."""

from contextlib import closing, suppress
from dataclasses import dataclass
from threading import Event
from typing import Any

import torch

from backbone.dinov2 import DinoV2Body, DinoV2WithFPN
from backbone.stages import body_of
from data_utils.errors import BadFile
from faster_rcnn.training.data import RunData
from network_files.fast.guard import is_unchanged, plain_class
from train_utils.feature_cache import FeatureCache
from train_utils.loop import State
from train_utils.progress import ProgressBar
from train_utils.stop_signals import Stopped
from train_utils.time_limit import Clock


def may_cache(data: RunData, own_transforms: object, device: torch.device) -> bool:
    """Cached features can follow only our own augmentations. A GPU computes them as it goes."""
    return device.type == "cpu" and data.files is not None and not own_transforms


def cache_for(model: Any) -> FeatureCache | None:
    """None unless the model has a frozen ViT, and neither that nor the way to it is the user's own."""
    body: Any = body_of(model)
    if (
        plain_class(body) is not DinoV2Body
        or plain_class(model.backbone) is not DinoV2WithFPN
        or any(parameter.requires_grad for parameter in body.vit.parameters())
    ):
        return None
    way = (model, model.transform, model.backbone, body, *body.vit.modules())
    return FeatureCache(body.vit, model.transform) if is_unchanged(way) else None


@dataclass
class Caching:
    """A callback. It comes after the clock, which settles the validation images by their cost without the cache."""

    cache: FeatureCache
    data: RunData
    clock: Clock
    interrupted: Event

    def on_train_start(self, state: State) -> None:
        group, cache = state.trainer.group, self.cache
        wanted = ((self.data.train, range(len(self.data.train))), (self.data.val, self.clock.validator.indices))
        if not cache.reserve(*((dataset.images, indices) for dataset, indices in wanted)):
            group.say(f"Not all images' features fit into {cache.folder}. The others are computed at each step.")
        due = []
        for dataset, indices in wanted:
            dataset.feature_cache = cache
            own = cache.missing(dataset.images, indices[group.rank :: group.size])
            due += [(dataset, index) for index in own if cache.name(dataset.images, index) in cache.reserved]
        with closing(ProgressBar("DINOv2 features", len(due), show=group.is_first)) as bar:
            for dataset, index in due:
                if self.interrupted.is_set():
                    break
                with suppress(BadFile):  # the loader will report it
                    dataset[index]
                bar.advance(f"kept in {cache.folder}")
        if any(group.gather(self.interrupted.is_set())):
            raise Stopped("")
        self.clock.time_evaluation(state)
