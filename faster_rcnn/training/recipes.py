"""The recipes, and how flags change them."""

import math
from dataclasses import replace

from data_utils.errors import UserError
from faster_rcnn.commands.train import Settings
from train_utils.recipe import Recipe
from train_utils.schedule import Schedule

SCRIPT_MODELS = {
    "train_mobilenet": "mobilenet_v2",
    "train_resnet50_fpn": "resnet50_fpn",
    "train_multi_GPU": "resnet50_fpn",
}
DEFAULT_MODEL = "mobilenet_v2_fpn"
MOBILENET_STEM = ("0", "1", "2", "3")
MOBILENET_TO_STRIDE_8 = (*MOBILENET_STEM, "4", "5", "6")  # few weights, but a large part of a step's time
RESNET_STEM = ("conv1", "bn1", "layer1")

# Each `lr` is for its recipe's `total_batch`.
CLASSIC = {
    "train_mobilenet": Recipe(
        Schedule(25, lr_steps=(8, 11, 14, 17, 20, 23), lr_gamma=0.33, frozen_until=5),
        lr=0.005,
        wd=5e-4,
        batch_size=8,
        total_batch=8,
        keep_epochs=5,
    ),
    "train_resnet50_fpn": Recipe(
        Schedule(15, lr_steps=(3, 6, 9, 12), lr_gamma=0.33),
        lr=0.01,
        wd=1e-4,
        batch_size=8,
        total_batch=8,
        keep_epochs=None,
    ),
    "train_multi_GPU": Recipe(
        Schedule(20, lr_steps=(7, 12), lr_gamma=0.1), lr=0.02, wd=1e-4, batch_size=4, total_batch=32, keep_epochs=None
    ),
}
# The classic recipe of mobilenet_v2_fpn, which has no script: the plain way to train it.
PLAIN = Recipe(
    Schedule(20, "cosine"), lr=1e-3, wd=1e-4, batch_size=4, total_batch=4, optimizer="adamw", backbone_lr_factor=0.1
)
TUNED = Recipe(
    Schedule(12, "cosine", warm_up_steps=100, first_size=0.6),
    lr=1e-3,
    wd=0.05,
    batch_size=4,
    total_batch=4,
    optimizer="adamw",
    backbone_lr_factor=0.06,
    augment=True,
    average=True,
    share_box_regression=True,
)
TUNED_STEPS = 1500  # a small data set gets more epochs, until it has about this many updates
TUNED_MAX_EPOCHS = 100
TUNED_FOR_WIDE_HEADS = replace(TUNED, lr=2e-4, backbone_lr_factor=0.25)  # AdamW's steps add up over a layer's inputs


def is_tuned(settings: Settings) -> bool:
    return settings.recipe == "tuned" or (settings.recipe is None and settings.script is None)


def choose_recipe(settings: Settings, model: str, pretrained: bool, images: int, processes: int) -> Recipe:
    base = _base(settings, model)
    batch_size = settings.batch_size or base.batch_size
    total_batch = batch_size * (settings.accumulate or 1) * processes
    steps_per_epoch = math.ceil(images / total_batch)
    growth = total_batch / base.total_batch
    chosen = {
        name: value
        for name in ("lr", "wd", "momentum", "aspect_ratio_group_factor", "time_limit", "patience", "sync_bn", "seed")
        if (value := getattr(settings, name)) is not None
    }
    recipe = replace(
        base,
        schedule=_schedule(settings, base.schedule, steps_per_epoch),
        lr=base.lr * (growth if base.optimizer == "sgd" else math.sqrt(growth)),
        batch_size=batch_size,
        total_batch=total_batch,
        frozen=_frozen_layers(settings, model),
        open_ended=settings.time_limit is not None and settings.epochs is None,
    )
    if not pretrained:  # random layers must all learn, from the start and at the full rate
        recipe = replace(recipe, frozen=(), backbone_lr_factor=1, schedule=replace(recipe.schedule, frozen_until=0))
    return replace(recipe, **chosen)


def _base(settings: Settings, model: str) -> Recipe:
    if is_tuned(settings):
        return TUNED if model == DEFAULT_MODEL else TUNED_FOR_WIDE_HEADS
    if settings.script:
        return CLASSIC[settings.script]
    if model == DEFAULT_MODEL:
        return PLAIN
    return CLASSIC["train_mobilenet" if model == "mobilenet_v2" else "train_resnet50_fpn"]


def _frozen_layers(settings: Settings, model: str) -> tuple[str, ...]:
    if model.startswith("mobilenet"):
        return MOBILENET_TO_STRIDE_8 if is_tuned(settings) else MOBILENET_STEM
    return RESNET_STEM if model.startswith("resnet") else ()


def _schedule(settings: Settings, schedule: Schedule, steps_per_epoch: int) -> Schedule:
    epochs = schedule.epochs
    if is_tuned(settings):
        epochs = min(TUNED_MAX_EPOCHS, max(epochs, math.ceil(TUNED_STEPS / steps_per_epoch)))
    else:
        schedule = replace(schedule, warm_up_steps=min(schedule.warm_up_steps, steps_per_epoch))
    schedule = schedule.scaled_to(settings.epochs or epochs)
    if settings.lr_steps is not None:
        schedule = replace(schedule, decay="steps", lr_steps=settings.lr_steps)
    if settings.lr_gamma is not None:
        if schedule.decay != "steps":
            raise UserError("This recipe's rate falls along a cosine. --lr-gamma needs --lr-steps, or another recipe.")
        schedule = replace(schedule, lr_gamma=settings.lr_gamma)
    if (settings.start_epoch or 0) >= schedule.epochs:
        raise UserError(f"--start-epoch {settings.start_epoch} leaves none of the run's {schedule.epochs} epochs.")
    return schedule
