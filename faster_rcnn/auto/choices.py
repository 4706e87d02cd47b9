"""Filling in the settings that the user has left open, from the data, the device and the time limit."""

import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from faster_rcnn.auto.budget import Budget
from faster_rcnn.auto.input_size import fit_to_data
from faster_rcnn.auto.postprocessing import postprocessing_for
from faster_rcnn.auto.probe import probe
from faster_rcnn.auto.symmetry import free_augmentations
from faster_rcnn.model_settings import ModelSettings
from faster_rcnn.presets import DINOV2_MODEL, LIGHT_MODEL
from faster_rcnn.training.data import RunData
from faster_rcnn.weights.downloads import OfflineError
from train_utils.distributed import Group
from train_utils.recipe import Recipe


class Choices(NamedTuple):
    model_settings: ModelSettings
    recipe: Recipe
    notes: list[str]  # for the user
    is_too_slow: bool = False  # the model's features would take most of the time limit


@dataclass(frozen=True)
class Situation:
    """What the choices depend on."""

    data: RunData
    group: Group
    started: float  # by time.monotonic()
    may_cache: bool  # a frozen ViT's features
    open_fields: set[str]  # of the model's settings, and "augment"


def choose_model(data: RunData, device: torch.device) -> tuple[str, list[str]]:
    """Choose the default model by a linear probe. Returns its name, and messages for the user."""
    try:
        result = probe(data.train, device)
    except OfflineError as error:  # the MobileNet's file may have been placed
        return LIGHT_MODEL, [f"{DINOV2_MODEL} was not considered, since this machine is offline ({error.__cause__})"]
    if result is None:
        return LIGHT_MODEL, []
    return result.model, [str(result)]


def choose_settings(model: Any, settings: ModelSettings, recipe: Recipe, situation: Situation) -> Choices:
    """Choose the open settings for a model that has its first weights. The recipe says which kinds are wanted."""
    data, open_fields = situation.data, situation.open_fields
    notes: list[str] = []
    images = data.files.splits["train"] if data.files else None

    if recipe.polish_boxes:
        wanted = postprocessing_for(images)
        settings = settings.changed(**{name: value for name, value in wanted.items() if name in open_fields})
    if images is None:
        return Choices(settings, recipe, notes)

    may_resize = recipe.fit_input_size and {"min_size", "max_size"} <= open_fields and not settings.fixed_size
    may_change_patches = "vit_stride" in open_fields
    if may_resize:
        settings = fit_to_data(settings, images)
    if may_change_patches:
        settings = settings.with_patches()

    if recipe.fit_augmentation and "augment" in open_fields:
        free = [name for name in free_augmentations(model, images) if name not in recipe.augment]
        if free:
            recipe = replace(recipe, augment=(*recipe.augment, *free))
            notes.append(
                f"These images look the same when flipped or rotated, so the run adds {' and '.join(free)}; "
                "--augment overrides this"
            )

    if not recipe.time_limit or settings.custom:  # timing a step needs a copy, which not every model allows
        return Choices(settings, recipe, notes)
    seconds = recipe.time_limit * 60 - (time.monotonic() - situation.started)
    budget = Budget(model, recipe, data.train, situation.group, seconds, situation.may_cache, may_change_patches)
    settings, is_too_slow = budget.fit(settings, may_resize)
    return Choices(settings, recipe, notes + budget.notes, is_too_slow)
