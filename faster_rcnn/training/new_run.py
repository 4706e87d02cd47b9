"""Planning a new run: flags and data -> the model, the recipe and the first weights."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from data_utils.dataset import load_for_training
from data_utils.errors import UserError
from data_utils.reader import Dataset
from faster_rcnn.commands.train import Settings
from faster_rcnn.models import build_model
from faster_rcnn.presets import ModelSettings, Norm, preset
from faster_rcnn.training import initial_weights
from faster_rcnn.training.fitting import fit_to_data
from faster_rcnn.training.initial_weights import COCO_URLS, InitialWeights
from faster_rcnn.training.plan import Plan, fingerprints
from faster_rcnn.training.recipes import DEFAULT_MODEL, SCRIPT_MODELS, choose_recipe, is_tuned
from train_utils.loop import RunState
from train_utils.recipe import Recipe
from train_utils.scoring import detection_cap

NAMED_INITS = (None, "coco", "imagenet", "none")
LIVE_NORM_BATCH = 8  # with fewer images a process, batch statistics are too noisy


def model_name(settings: Settings) -> str:
    return settings.model or SCRIPT_MODELS.get(settings.script or "", DEFAULT_MODEL)


def plan_new_run(settings: Settings, folder: Path, processes: int) -> tuple[Plan, Dataset]:
    name = preset(model_name(settings)).name
    data, split = load_for_training(settings, settings.seed or 0)
    if settings.num_classes not in (None, len(data.classes)):
        raise UserError(
            f"--num-classes is {settings.num_classes}, but the data has {len(data.classes)} besides the background: "
            f"{', '.join(data.classes)}. The flag can be left out."
        )
    if not any(len(image.labels) for image in data.splits["train"]):
        raise UserError(f"The training images of {settings.data_path} have no labelled object.")

    if settings.init in NAMED_INITS:
        default = "coco" if name in COCO_URLS and (settings.script or not is_tuned(settings)) else "imagenet"
        weights = initial_weights.fetch(settings.init or default, name)
    else:
        weights = initial_weights.read_file(Path(settings.init or "").expanduser(), settings.model)
    name = weights.detector.settings.name if weights.detector else name
    images = len(data.splits["train"])
    recipe = choose_recipe(settings, name, weights.pretrained, images, processes)
    model_settings = _model_settings(settings, name, weights, recipe, data)

    torch.manual_seed(recipe.seed)
    model = build_model(model_settings, len(data.classes) + 1)
    if recipe.share_box_regression:  # they get equal updates, so they must start equal
        for parameter in model.roi_heads.box_predictor.get_submodule("bbox_pred").parameters():
            torch.nn.init.zeros_(parameter)
    initial_weights.load_into(model, model_settings, weights, _predictor_rows(settings, weights, data.classes))
    step = (settings.start_epoch or 0) * math.ceil(images / recipe.total_batch)
    state = RunState(step=step, recorded_step=step, position=settings.start_epoch or 0)
    first = {"model": model.state_dict()}
    plan = Plan(
        settings, folder, model_settings, recipe, data.classes, weights.source, split, fingerprints(data), state, first
    )
    return plan, data


def _model_settings(
    settings: Settings, name: str, weights: InitialWeights, recipe: Recipe, data: Dataset
) -> ModelSettings:
    model = weights.detector.settings if weights.detector else preset(name)
    model = model.changed(min_size=settings.min_size, max_size=settings.max_size, roi_pool=settings.roi_pool)
    sized = settings.min_size or settings.max_size or weights.detector  # a detector comes with the size it knows
    if is_tuned(settings) and name == DEFAULT_MODEL and not sized:
        model = fit_to_data(model, data.splits["train"])
    norm = _norm(settings, name, weights, recipe)
    return replace(
        model,
        norm=norm,
        norm_eps=model.norm_eps if norm == "frozen" else model.norm_eps or ModelSettings.norm_eps,
        max_detections=max(detection_cap(images, settings.max_detections) for images in data.splits.values()),
    )


def _norm(settings: Settings, name: str, weights: InitialWeights, recipe: Recipe) -> Norm:
    if settings.norm == "frozen" and not weights.pretrained:
        raise UserError("--norm frozen needs statistics to freeze, and --init none loads none. Use --norm live.")
    if settings.norm == "frozen" and settings.sync_bn:
        raise UserError("--sync-bn shares live statistics, so it does not go with --norm frozen.")
    if settings.norm:
        return settings.norm
    if not weights.pretrained or settings.sync_bn:
        return "live"
    if is_tuned(settings) or name == DEFAULT_MODEL:
        return "frozen"
    return "live" if name == "mobilenet_v2" or recipe.batch_size >= LIVE_NORM_BATCH else "frozen"


def _predictor_rows(settings: Settings, weights: InitialWeights, classes: Sequence[str]) -> Sequence[int | None] | None:
    detector = weights.detector
    if detector is None:
        return None
    continued = bool(settings.start_epoch)
    if detector.classes is None:
        # Unnamed classes are taken for the data's only where the user says that this is the same training going on.
        return (
            range(len(classes) + 1)
            if detector.num_classes == len(classes) + 1 and (continued or settings.classes)
            else None
        )
    if is_tuned(settings) or continued or set(detector.classes) == set(classes):
        return initial_weights.rows_by_name(classes, detector.classes)
    return None
