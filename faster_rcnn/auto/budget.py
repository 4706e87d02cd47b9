"""Fitting a new model to a time limit, by what a step and an image's features take on this machine."""

import copy
import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from data_utils.errors import BadFile
from data_utils.images.decoding import load_annotated
from faster_rcnn.auto.input_size import resized
from faster_rcnn.model_settings import VIT_PATCHES, ModelSettings
from faster_rcnn.models import configure
from faster_rcnn.training.caching import cache_for
from network_files.cached_features import KEY, CachedFeatures
from network_files.fast.trial import warm_seconds
from train_utils.batches import MicroBatch
from train_utils.dataset import DetectionDataset
from train_utils.distributed import Group
from train_utils.loader import Batch
from train_utils.precision import has_float16
from train_utils.recipe import Recipe
from train_utils.step import Trainer

# The input shrinks until the run can make this many steps, but not below this shorter side. In this order.
STEPS_AND_SIDES = ((800, 320), (250, 192))
FIXED_SHARE = 0.15  # of a step's time does not depend on the pixels
MEAN_STEP = 0.8  # of one at the full size, since training draws smaller sizes too
EASY_SHARE, MOST_SHARE = 0.35, 0.6  # of the time for the features: without giving up patches, and at all


@dataclass
class Budget:
    model: Any
    recipe: Recipe
    dataset: DetectionDataset
    group: Group
    seconds: float  # that are left
    may_cache: bool
    may_change_patches: bool
    notes: list[str] = field(default_factory=list)

    def fit(self, settings: ModelSettings, may_shrink: bool) -> tuple[ModelSettings, bool]:
        """Fit the settings to the time. Also returns whether the model's features would still take too long."""
        features = 0.0
        with suppress(BadFile), torch.random.fork_rng([]):  # the loader will report such a file
            settings, features = self._fewer_patches(settings)
            if may_shrink and (smaller := self._fewer_pixels(settings, self.seconds - features)) != settings:
                settings, features = self._fewer_patches(smaller)
        configure(self.model, settings)
        return settings, features > MOST_SHARE * self.seconds

    def _fewer_patches(self, settings: ModelSettings) -> tuple[ModelSettings, float]:
        """Choose the most patches whose features are soon computed. Also returns the seconds that those will take."""
        candidates = [settings.with_patches(most) for most in VIT_PATCHES] if self.may_change_patches else [settings]
        settings = candidates[0]
        configure(self.model, settings)
        if not (self.may_cache and (cache := cache_for(self.model))):
            return settings, 0
        images = self.dataset.images
        typical = load_annotated(images[int(np.argsort(np.divide(*images.sizes.T))[len(images) // 2])])
        for fewer in dict.fromkeys(candidates):
            configure(self.model, fewer)
            count = len(cache.missing(images, range(len(images)))) / self.group.size
            needed = count and count * warm_seconds(lambda: cache.compute(typical), self.group.device)
            if needed <= EASY_SHARE * self.seconds:
                break
        return fewer, needed

    def _fewer_pixels(self, settings: ModelSettings, seconds: float) -> ModelSettings:
        full = size = settings.min_size[-1]
        if full <= STEPS_AND_SIDES[-1][1]:
            return settings
        passes = self.recipe.total_batch / self.recipe.batch_size / self.group.size
        steps = max(0, seconds) / (MEAN_STEP * passes * self._pass_seconds())
        for wanted, smallest in STEPS_AND_SIDES:
            pixels = max(0, steps / wanted - FIXED_SHARE) / (1 - FIXED_SHARE)
            size = min(size, full if pixels >= 1 else max(smallest, int(full * math.sqrt(pixels)) // 32 * 32))
        if size == full:
            return settings
        self.notes.append(
            f"At a side of {full}, the time would allow about {steps:.0f} steps; --min-size overrides this"
        )
        return resized(settings, size)

    def _pass_seconds(self) -> float:
        device, model = self.group.device, copy.deepcopy(self.model)
        indices = np.linspace(0, len(self.dataset) - 1, self.recipe.batch_size).astype(int).tolist()
        items = [self.dataset[index] for index in indices]
        if self.may_cache and (cache := cache_for(model)):
            blank = CachedFeatures(torch.zeros(1, 1, cache.vit.out_channels), torch.eye(3))
            items = [(image, target | {KEY: blank}) for image, target in items]
        model.to(device).train().transform.min_size = model.transform.min_size[-1:]
        scaler = torch.GradScaler(device.type, enabled=has_float16(device))
        trainer = Trainer(model, torch.optim.AdamW(model.parameters(), 0, fused=True), Group(device), scaler)
        batch = Batch.of(MicroBatch(0, indices, 1), items).to(device)
        return warm_seconds(lambda: trainer.step([batch]), device)
