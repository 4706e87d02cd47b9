"""When a run takes its ViT's features from the cache, and filling that before the first step."""

from contextlib import closing, suppress
from threading import Event
from typing import Any

import torch

from backbone.dinov2 import DinoV2Body, DinoV2WithFPN
from backbone.layers import body_of
from data_utils.errors import BadFile
from faster_rcnn.training.data import RunData
from network_files.fast.guard import is_unchanged, plain_class
from train_utils.feature_cache import FeatureCache
from train_utils.progress import ProgressBar
from train_utils.state import State
from train_utils.stop_signals import Stopped
from train_utils.time_limit import Clock


def may_cache(data: RunData, own_transforms: object, device: torch.device) -> bool:
    """Tell whether a run may cache features. They follow only our own augmentations, and a GPU needs no cache."""
    return device.type == "cpu" and data.files is not None and not own_transforms


def cache_for(model: Any) -> FeatureCache | None:
    """Make the cache for a model's frozen ViT. Returns None if it has none, or if the user has changed it."""
    body: Any = body_of(model)
    if (
        plain_class(body) is not DinoV2Body
        or plain_class(model.backbone) is not DinoV2WithFPN
        or any(parameter.requires_grad for parameter in body.vit.parameters())
    ):
        return None
    way = (model, model.transform, model.backbone, body, *body.vit.modules())
    return FeatureCache(body.vit, model.transform) if is_unchanged(way) else None


def fill_cache(cache: FeatureCache, data: RunData, state: State, clock: Clock, interrupted: Event) -> None:
    """Compute the missing features of the training images, and of the validation images that `clock` has settled."""
    group = state.trainer.group
    wanted = ((data.train, range(len(data.train))), (data.val, clock.validator.indices))
    if not cache.reserve(*((dataset.images, indices) for dataset, indices in wanted)):
        group.say(f"Not all images' features fit into {cache.folder}. The others are computed at each step.")
    due = []
    for dataset, indices in wanted:
        dataset.feature_cache = cache
        own = cache.missing(dataset.images, indices[group.rank :: group.size])
        due += [(dataset, index) for index in own if cache.name(dataset.images, index) in cache.reserved]
    with closing(ProgressBar("DINOv2 features", len(due), show=group.is_first)) as bar:
        for dataset, index in due:
            if interrupted.is_set():
                break
            with suppress(BadFile):  # the loader will report it
                dataset[index]
            bar.advance(f"kept in {cache.folder}")
    if any(group.gather(interrupted.is_set())):
        raise Stopped("")
    clock.time_evaluation(state)
