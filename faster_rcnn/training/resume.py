"""The rest of a run, from its checkpoint."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from data_utils.dataset import OtherData
from data_utils.errors import UserError
from data_utils.settings import DataSettings
from faster_rcnn.models import own_losses, settings_of
from faster_rcnn.options import flag, part_of
from faster_rcnn.own_models import is_model_file
from faster_rcnn.settings import RunOptions, TrainSettings
from faster_rcnn.training.data import same_data
from faster_rcnn.training.parts import Parts
from faster_rcnn.training.planning import Plan
from faster_rcnn.weights.checkpoint import Checkpoint, checkpoint_in, read_file
from faster_rcnn.weights.saved_models import SavedModel
from train_utils.recipe import Recipe
from train_utils.run_folder import LAST
from train_utils.state import Progress

# These change where and for how long a run goes on, not what it learns from a step. The data is checked by content.
MAY_CHANGE = (
    *("data_path", "skip_bad_files", "unlabelled_as_background", "output_dir", "resume", "config", "test_only"),
    *("epochs", "time_limit", "patience", "batch_size", "accumulate", "world_size", "dist_url"),
    *(one.name for one in fields(RunOptions)),
)


def plan_resumed_run(path: Path, settings: TrainSettings, parts: Parts, processes: int) -> Plan:
    run = _with_flags(path, settings, parts, processes)
    notes = _unused_edits(run, parts)
    try:
        return Plan(run, model_of(run, parts, path), same_data(run, parts), notes)
    except OtherData as error:
        raise UserError(
            f"The images or labels in {run.data.where if run.data else 'the data'} are not those that the run was "
            f"trained on: {error}. To train on them from its weights, start a new run with --init {path}"
        ) from error


def is_latest(path: Path, folder: Path) -> bool:
    """Tell whether a checkpoint is of the state that a run's `folder` is in."""
    if path.parent.resolve() != folder.resolve() or not (folder / LAST).exists():
        return False
    runs = (checkpoint_in(read_file(one), one) for one in (path, folder / LAST))
    return path.name == LAST or len({run and run.progress and run.progress.step for run in runs}) == 1


def _with_flags(path: Path, settings: TrainSettings, parts: Parts, processes: int) -> Checkpoint:
    """Read a run's checkpoint, and apply the flags that may change on resuming. Any other must be as it was."""
    run = checkpoint_in(read_file(path), path)
    if not (run and run.recipe and run.progress):
        raise UserError(f"{path} has no run of ours to resume. To go on from it: --init {path} --start-epoch N")
    flags = settings.absolute_flags()
    if is_model_file(settings.model):  # it may have moved, and the weights show whether it fits
        del flags["model"]
    has = run.effective_flags() | {"classes": list(run.classes), "set": run.settings.get("set")}
    conflicts = [
        f"{flag(name)} {value} (the run has {has.get(name)})"
        for name, value in flags.items()
        if name not in MAY_CHANGE and value not in (run.settings.get(name), has.get(name))
    ]
    if run.transforms != parts.own_transforms(run.recipe) and (run.transforms or not parts.recipe):
        conflicts.append(f"other transforms (the run has {run.transforms or 'those of its recipe'})")
    if conflicts:
        raise UserError(
            f"--resume continues a run as it was, which conflicts with {'; '.join(conflicts)}. "
            f"Leave that out, or start a new run from its weights with --init {path}"
        )
    changes = {name: value for name, value in flags.items() if name in MAY_CHANGE}
    # The device is not inherited: a run often moves to another machine. One that was kept off the GPU stays so.
    device = {"device": "cpu" if run.options.device == "cpu" else None}
    return replace(
        run,
        recipe=_extended(_with_batch(run.recipe, settings, processes), settings, run.progress, run.epoch),
        data=run.data and part_of(DataSettings, vars(run.data) | changes),
        options=part_of(RunOptions, vars(run.options) | device | changes),
        settings=run.settings | changes,
    )


def _unused_edits(run: Checkpoint, parts: Parts) -> list[str]:
    """Return a note if the script that resumes a run says other things than the one that started it."""
    if not (run.script and parts.recipe):
        return []
    now = parts.script(settings_of(parts.module(len(run.classes) + 1))) or {}
    edits = ", ".join(name for name in run.script if now.get(name) != run.script[name]).replace("custom", "layers")
    return [f"The run goes on as it was, without this script's other {edits}. --epochs extends it."] if edits else []


def model_of(run: Checkpoint, parts: Parts, source: object) -> nn.Module:
    """Build the run's model with its scored weights. A script's model is used only if it is still the run's."""
    module: Any = parts.module(len(run.classes) + 1)
    if module is not None and module is not parts.model:
        own, stored = settings_of(module), run.model_settings
        is_the_same = (own.name, own.custom, own.head_width) == (stored.name, stored.custom, stored.head_width)
        module = module if is_the_same or stored.custom else None
    model = SavedModel(str(source), run.model, run.model_settings, run.classes, run).build(module)
    losses = own_losses(model)
    if losses != run.own_losses:
        raise UserError(
            f"The run's own losses are {', '.join(run.own_losses) or 'none'}, and this model's are "
            f"{', '.join(losses) or 'none'}. Resume with the run's model: "
            f"--model {run.model_file or 'FILE.py'}, or `model=` in Python."
        )
    frozen = tuple(f"{name}." for name in run.frozen)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not f"{name}.".startswith(frozen))
    return model


def _with_batch(recipe: Recipe, settings: TrainSettings, processes: int) -> Recipe:
    """Apply --batch-size. The total batch stays on any number of processes: each makes the passes that it needs."""
    batch_size = settings.batch_size or recipe.batch_size
    total = batch_size * (settings.accumulate or 1) * processes
    if (batch_size != recipe.batch_size or settings.accumulate) and total != recipe.total_batch:
        raise UserError(
            f"The run's total batch is {recipe.total_batch}, but --batch-size {batch_size} and --accumulate "
            f"{settings.accumulate or 1} on {processes} process(es) make {total}. Leave both out, or keep the total."
        )
    return replace(recipe, batch_size=batch_size)


def _extended(recipe: Recipe, settings: TrainSettings, progress: Progress, epochs_done: int) -> Recipe:
    """Extend a run. More epochs leave the milestones where they were, and stretch a cosine to the new end."""
    if (epochs := settings.epochs) and (epochs != recipe.epochs or recipe.open_ended):
        if epochs <= epochs_done or (epochs < recipe.epochs and not recipe.open_ended):
            has = f"has done {epochs_done}" if recipe.open_ended else f"has {recipe.epochs}"
            raise UserError(f"--epochs {epochs} would shorten the run, which {has}. On resuming it can only grow.")
        progress.position, progress.evaluations_since_best = min(progress.position, epochs_done), 0
        recipe = replace(recipe, epochs=epochs, first_size=1, time_limit=None, open_ended=False)
    if settings.time_limit not in (None, recipe.time_limit):
        if settings.time_limit * 60 <= progress.seconds:
            raise UserError(f"--time-limit counts the whole run, which has taken {progress.seconds / 60:.1f} minutes.")
        if recipe.time_limit:  # go back to the place in the schedule that the time so far now stands for
            progress.position *= min(1, recipe.time_limit / settings.time_limit)
        recipe = replace(recipe, time_limit=settings.time_limit)
    return replace(recipe, patience=settings.patience or recipe.patience)
