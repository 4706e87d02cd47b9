"""A new run: flags, parts and data -> its model with the first weights, and the checkpoint of its step 0."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from backbone.stages import body_of
from data_utils.errors import UserError
from data_utils.settings import DataSettings
from faster_rcnn.checkpoint import Checkpoint
from faster_rcnn.downloads import OfflineError
from faster_rcnn.model_settings import PROPOSALS_PER_OBJECT, ModelSettings
from faster_rcnn.models import CUSTOM, build_model, classes_of, configure, differences, has_random_backbone, settings_of
from faster_rcnn.options import part_of
from faster_rcnn.presets import COCO_MODEL, DINOV2_MODEL, LIGHT_MODEL, RESNET, TUNED, find_preset
from faster_rcnn.saved_models import SavedModel
from faster_rcnn.settings import RunOptions, TrainSettings
from faster_rcnn.training.budget import Budget
from faster_rcnn.training.caching import may_cache
from faster_rcnn.training.data import RunData, new_data
from faster_rcnn.training.flags import absolute_flags, script_flags
from faster_rcnn.training.initial_weights import initialise
from faster_rcnn.training.input_size import fit_to_data, with_patches
from faster_rcnn.training.parts import Parts
from faster_rcnn.training.polishing import polished
from faster_rcnn.training.probe import probe
from faster_rcnn.training.recipes import complete_recipe
from faster_rcnn.training.symmetry import free_augmentations
from faster_rcnn.weights import NAMED, InitialWeights, fetch
from train_utils.distributed import Group
from train_utils.loop import Progress
from train_utils.recipe import Recipe
from train_utils.scoring import detection_cap
from train_utils.scoring.scores import DEFAULT_CAP

Own = ModelSettings | None  # of a model that the user or a script has built


class NewRun(NamedTuple):
    run: Checkpoint
    model: nn.Module
    data: RunData
    notes: list[str]  # for the user


def new_run(settings: TrainSettings, parts: Parts, group: Group, started: float) -> NewRun:
    """`started` is by `time.monotonic()`."""
    init = settings.init or parts.init
    seed = getattr(parts.recipe, "seed", 0) if settings.seed is None else settings.seed
    named = settings.model and find_preset(settings.model).settings.name
    weights = fetch(init, named) if init and init not in NAMED else None
    detector = weights.detector if weights else None  # a file may choose the model, and the split
    data = new_data(settings, parts, seed, detector.ours.record if detector and detector.ours else None)

    torch.manual_seed(seed)
    module, own = _own_model(parts, len(data.classes) + 1, named, detector if settings.init else None)
    chosen = own.name if own else named or (detector and detector.settings.name)
    name, notes = (chosen, []) if chosen else _default_model(settings, parts, data, group.device)
    planner = _Planner(settings, parts, data, group, started, seed, module, own, weights)
    new, too_slow = planner.plan(name)
    if too_slow and not chosen:
        new = planner.plan(LIGHT_MODEL)[0]
        notes = [f"{name}'s features would take most of the time; --model overrides this"]
    return new._replace(notes=notes + new.notes)


def _default_model(settings: TrainSettings, parts: Parts, data: RunData, device: torch.device) -> tuple[str, list[str]]:
    """With a note. DINOv2 can pay only with its pretrained weights, and on the CPU only with cached features."""
    if settings.init == "coco":
        return COCO_MODEL, []
    is_quick = device.type != "cpu" or (may_cache(data, parts.transforms, device) and not settings.trainable_layers)
    is_open = data.files and is_quick and settings.init in (None, "imagenet") and settings.recipe != "classic"
    try:
        result = probe(data.train, device) if is_open else None
    except OfflineError as error:  # the MobileNet's file may have been placed
        return LIGHT_MODEL, [f"{DINOV2_MODEL} was not considered, since this machine is offline ({error.__cause__})"]
    return (result.model, [str(result)]) if result else (LIGHT_MODEL, [])


@dataclass(frozen=True)
class _Planner:
    """What is settled before a model is chosen, and the run that follows from it for each."""

    settings: TrainSettings
    parts: Parts
    data: RunData
    group: Group
    started: float
    seed: int
    module: Any  # the user's or a script's, if any
    own: Own
    given_weights: InitialWeights | None  # from a file

    def plan(self, name: str) -> tuple[NewRun, bool]:
        """And whether the model is too slow for the time limit."""
        settings, parts, data, own = self.settings, self.parts, self.data, self.own
        if self.module is None:  # however it was chosen
            torch.manual_seed(self.seed)
        base = _base_recipe(settings, parts, name, self.module)
        weights, pretrained = self._weights(name, base)
        recipe = complete_recipe(base, settings, pretrained, len(data.train), self.group.size)

        first = weights.detector
        if first and own and (self.module is parts.model or not settings.init):  # only the flag may change a script's
            first = replace(first, settings=replace(own, norm_eps=first.settings.norm_eps))
        model_settings = _model_settings(settings, name, own, first, recipe, data)
        model = build_model(model_settings, len(data.classes) + 1) if self.module is None else self.module
        configure(model, model_settings)
        notes = initialise(model, weights, settings, recipe, data)
        if not pretrained and recipe.trainable_layers is None and model is not parts.model:
            body_of(model).requires_grad_(True)
        if not pretrained and model_settings.norm == "frozen" and has_random_backbone(model):
            notes.append('Random weights under frozen batch norm will hardly learn: give the backbone norm="live"')

        transforms, too_slow = None if settings.augment else parts.own_transforms(recipe), False
        may_augment = recipe.fit_augmentation and weights.backbone and not (settings.augment or transforms)
        if may_augment and data.files and (free := free_augmentations(model, data.files.splits["train"])):
            recipe = replace(recipe, augment=(*recipe.augment, *free))
            notes.append(f"The images have no up, so {' and '.join(free)} are added; --augment overrides this")
        if recipe.time_limit and data.files and self.module is None and not first:
            may_shrink = recipe.fit_input_size and not (settings.min_size or settings.max_size)
            seconds = recipe.time_limit * 60 - (time.monotonic() - self.started)
            cached = may_cache(data, transforms, self.group.device)
            budget = Budget(model, recipe, data.train, self.group, seconds, cached)
            model_settings, too_slow = budget.fit(model_settings, may_shrink)
            notes += budget.notes
        run = self._step_zero(model, model_settings, recipe, weights.source, transforms)
        return NewRun(run, model, data, notes), too_slow

    def _weights(self, name: str, recipe: Recipe) -> tuple[InitialWeights, bool]:
        """And whether the backbone will be pretrained."""
        weights, init = self.given_weights, self.settings.init or self.parts.init
        if weights is None and (init or self.module is None):
            has_coco = name != CUSTOM and find_preset(name).coco is not None
            default = self.parts.init or ("coco" if recipe.name == "classic" else "imagenet")
            weights = fetch(self.settings.init or ("imagenet" if default == "coco" and not has_coco else default), name)
        pretrained = bool(weights.detector or weights.backbone) if weights else not has_random_backbone(self.module)
        if weights is None or (init == "none" and self.module is self.parts.model is not None):
            weights = InitialWeights("its own weights")
        return weights, pretrained

    def _step_zero(
        self, model: nn.Module, model_settings: ModelSettings, recipe: Recipe, init: str, transforms: Any
    ) -> Checkpoint:
        flags, epochs_done = absolute_flags(self.settings), self.settings.start_epoch or 0
        step = epochs_done * math.ceil(len(self.data.train) / recipe.total_batch)
        run = Checkpoint(
            model=model.state_dict(),
            classes=self.data.classes,
            model_settings=model_settings,
            recipe=recipe,
            data=part_of(DataSettings, flags) if self.data.files else None,
            options=part_of(RunOptions, flags),
            init=init,
            script=self.parts.script(self.own),
            transforms=transforms,
            frozen=tuple(name for name, parameter in model.named_parameters() if not parameter.requires_grad),
            progress=Progress(step=step, recorded_step=step, position=epochs_done),
            **vars(self.data.record),
        )
        return replace(run, settings=(script_flags(run, self.parts.init) if self.parts.recipe else {}) | flags)


def _own_model(parts: Parts, labels: int, named: str | None, detector: SavedModel | None) -> tuple[Any, Own]:
    """The user's module and its settings. A script's gives way to another preset that --model or --init names."""
    if (module := parts.module(labels)) is None:
        return None, None
    if classes_of(module) not in (None, labels):
        raise UserError(f"The model has {classes_of(module)} labels, but the data has {labels} with the background.")
    own, other = settings_of(module), named or (detector.settings.name if detector else None)
    gives_way = module is not parts.model and other not in (None, own.name) and (named or not own.custom)
    return (None, None) if gives_way else (module, own)


def _base_recipe(settings: TrainSettings, parts: Parts, name: str, module: nn.Module | None) -> Recipe:
    classic, tuned = (RESNET, TUNED) if name == CUSTOM else (find_preset(name).classic, find_preset(name).tuned)
    recipe = classic if settings.recipe == "classic" else tuned
    if parts.recipe and settings.recipe != "tuned":
        recipe = parts.recipe
        if module is None:  # which layers are frozen depends on the model
            recipe = replace(recipe, trainable_layers=classic.trainable_layers, norm=classic.norm)
    if isinstance(parts.model, nn.Module):  # what the user has built stays as it is
        recipe = replace(recipe, trainable_layers=None, norm="live" if settings.init == "none" else None)
    if module is not None and recipe is not parts.recipe:
        recipe = replace(
            recipe, fit_input_size=False, fit_augmentation=False, polish_boxes=False, share_box_regression=False
        )
    return replace(recipe, augment=("none",)) if parts.train_data is not None else recipe  # it has its own transforms


def _model_settings(
    settings: TrainSettings, name: str, own: Own, detector: SavedModel | None, recipe: Recipe, data: RunData
) -> ModelSettings:
    """The preset's; over those a detector's; then what the user's model has otherwise; then the flags."""
    model = usual = own if name == CUSTOM and own else find_preset(name).settings
    if detector and detector.settings.name == name != CUSTOM:
        model = replace(detector.settings, custom=False)
    if own:
        edited = differences(own, usual)
        model = replace(model, **{key: getattr(own, key) for key in (*edited, "norm", "head_width", "fpn_channels")})
    changes = settings.model_changes() | {"norm": recipe.norm}
    crowded = max(detection_cap(images, None) for images in data.files.splits.values()) if data.files else 0
    if crowded > max(DEFAULT_CAP, model.max_detections) and not settings.max_detections:
        changes["max_detections"] = crowded
    model = model.changed(**changes)
    if data.files and not (own or settings.proposals):  # for all but the odd image
        objects = np.quantile(data.files.splits["train"].object_counts, 0.99)
        model = model.changed(proposals=max(model.proposals[1], round(objects * PROPOSALS_PER_OBJECT)))
    if data.files and recipe.fit_input_size and not (settings.min_size or settings.max_size or detector):
        model = fit_to_data(model, data.files.splits["train"])
    if recipe.polish_boxes and not detector:
        model = polished(model, data.files.splits["train"] if data.files and settings.nms_threshold is None else None)
    if not (own or detector):
        model = with_patches(model)
    return replace(model, norm_eps=model.norm_eps or ModelSettings.norm_eps) if model.norm == "live" else model
