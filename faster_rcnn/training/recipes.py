"""How flags, the data's size and the first weights change a recipe."""

import math
from dataclasses import replace

from data_utils.errors import UserError
from faster_rcnn import assignments
from faster_rcnn.options import from_plain, given, to_plain
from faster_rcnn.settings import TrainSettings
from train_utils.recipe import Recipe

MOST_EPOCHS = 100  # that `min_steps` may ask for
LIVE_NORM_BATCH = 8  # with fewer images per process, batch statistics are too noisy
# For --optimizer: the learning rate for a batch of 4, and the weight decay.
OPTIMIZERS = {"sgd": {"lr": 0.005, "wd": 1e-4, "backbone_lr_factor": 1}, "adamw": {"lr": 2e-4, "wd": 0.05}}
FLAGS = (
    *("lr", "wd", "momentum", "lr_steps", "lr_gamma", "trainable_layers", "norm", "sync_bn", "augment"),
    *("aspect_ratio_group_factor", "time_limit", "patience", "seed"),
)


def complete_recipe(base: Recipe, settings: TrainSettings, pretrained: bool, images: int, processes: int) -> Recipe:
    """Scale a recipe to this run's batch and length, and then apply the flags, which beat it."""
    assigned = assignments.of_recipe(settings.set)
    total_batch = base.total_batch or base.batch_size
    base = from_plain(Recipe, to_plain(base) | assigned | {"total_batch": total_batch})  # which also checks a script's
    if settings.optimizer not in (None, base.optimizer):
        base = replace(base, optimizer=settings.optimizer, total_batch=4, **OPTIMIZERS[settings.optimizer or ""])  # type: ignore[arg-type]
    batch_size = settings.batch_size or base.batch_size
    total_batch = batch_size * (settings.accumulate or 1) * processes
    steps_per_epoch, growth = math.ceil(images / total_batch), total_batch / base.total_batch
    epochs = settings.epochs or max(base.epochs, min(MOST_EPOCHS, math.ceil(base.min_steps / steps_per_epoch)))
    recipe = replace(
        base.scaled_to(epochs),
        lr=base.lr * (growth if base.optimizer == "sgd" else math.sqrt(growth)),
        batch_size=batch_size,
        total_batch=total_batch,
        warm_up_steps=min(1000, steps_per_epoch) if base.warm_up_steps is None else base.warm_up_steps,
    )
    if not pretrained:  # random layers are all trained, from the start and at the full learning rate
        recipe = replace(recipe, backbone_lr_factor=1, frozen_until=0, trainable_layers=None, norm=base.norm and "live")
    if every := settings.lr_step_size:
        recipe = replace(recipe, decay="steps", lr_steps=tuple(range(every, epochs, every)))
    flags = {name: value for name, value in given(settings).items() if name in FLAGS}
    recipe = from_plain(Recipe, to_plain(recipe) | flags | assigned)
    if recipe.norm == "auto" or (recipe.sync_bn and not settings.norm):
        recipe = replace(recipe, norm="live" if recipe.sync_bn or batch_size >= LIVE_NORM_BATCH else "frozen")
    is_open = recipe.open_ended or (settings.time_limit is not None and settings.epochs is None)
    recipe = replace(recipe, decay="steps" if settings.lr_steps is not None else recipe.decay, open_ended=is_open)

    if settings.lr_gamma is not None and recipe.decay != "steps":
        raise UserError(
            "This recipe's learning rate has a cosine decay. --lr-gamma needs --lr-steps, or another recipe."
        )
    if (settings.start_epoch or 0) >= recipe.epochs:
        raise UserError(f"--start-epoch {settings.start_epoch} leaves none of the run's {recipe.epochs} epochs.")
    if recipe.norm == "frozen" and not pretrained:
        raise UserError("--norm frozen needs statistics to freeze, and --init none loads none. Use --norm live.")
    if recipe.norm == "frozen" and recipe.sync_bn:
        raise UserError("--sync-bn shares live statistics, so it does not go with --norm frozen.")
    return recipe
