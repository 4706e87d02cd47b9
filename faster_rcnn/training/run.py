"""One training run, top to bottom: model and data, optimiser, callbacks, `fit`."""

import sys
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import torch
from torch import nn

from backbone.stages import body_of
from data_utils.errors import UserError
from faster_rcnn import validating
from faster_rcnn.checkpoint import Checkpoint
from faster_rcnn.options import given, part_of
from faster_rcnn.saved_models import read_model
from faster_rcnn.settings import TrainSettings, ValidateSettings
from faster_rcnn.training import messages
from faster_rcnn.training.caching import Caching, cache_for, may_cache
from faster_rcnn.training.launching import launch
from faster_rcnn.training.loggers import loggers
from faster_rcnn.training.parts import Parts
from faster_rcnn.training.start import Start, start_run
from network_files.fast.memory import recycler
from train_utils.batches import BatchPlan, create_aspect_ratio_groups
from train_utils.callbacks import Checkpoints, Console, Schedule, Scoring
from train_utils.devices import can_compile, default_batch_size, default_workers, parse_devices
from train_utils.distributed import Group, join, launched
from train_utils.ema import EMA
from train_utils.evaluation import Validator
from train_utils.loader import Loader, Source
from train_utils.loop import Progress, State, fit
from train_utils.precision import float16_works, has_float16
from train_utils.recipe import Recipe
from train_utils.run_folder import BEST, LAST, write_config
from train_utils.safeguards import Guard, Tidying
from train_utils.spawning import refuse_unguarded_program
from train_utils.step import Trainer
from train_utils.stop_signals import DataLost, Stopped, stop_requests
from train_utils.time_limit import Clock
from train_utils.transforms import augmentation


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns: the run's folder, its metrics per epoch, and its `best` and `last` checkpoints."""

    folder: Path
    history: list[dict[str, float | None]]  # the rows of results.csv

    @property
    def best(self) -> Path:
        return self.folder / BEST

    @property
    def last(self) -> Path:
        return self.folder / LAST


def train(settings: TrainSettings, parts: Parts = Parts(), started: float | None = None) -> TrainResult:  # noqa: B008
    """`started` is by `time.monotonic()`. For a script it is when Python did, since its imports take seconds."""
    if started is None:
        started = time.monotonic() - (time.process_time() if parts.recipe else 0)
    refuse_unguarded_program()
    devices = parse_devices(settings.device)
    if settings.test_only:
        return _test_only(settings, parts)
    if len(devices) > 1 and not launched():
        result = launch(partial(train, settings, parts, started), devices)
        if isinstance(parts.model, nn.Module):
            read_model(result.last).build(parts.model)
        return result

    with join(devices, settings.dist_url) as group, ExitStack() as held:
        if settings.sync_bn and group.size > 1 and group.device.type != "cuda":
            raise UserError("--sync-bn needs GPUs: PyTorch has no synchronised batch norm for the CPU.")
        start = start_run(settings, parts, group, held, started)
        group.say(messages.introduction(start, group, settings.world_size))
        state = _fit(start, parts, group, started, held.enter_context(stop_requests()))
    recycler.give_back()
    return TrainResult(start.folder, state.history)


def _fit(start: Start, parts: Parts, group: Group, started: float, interrupted: Event) -> State:
    folder, run, model, data, _ = start
    recipe, options = run.recipe, run.options
    assert recipe and run.progress
    workers = default_workers(group.device) if options.workers is None else options.workers

    with torch.random.fork_rng([]):  # sizes may come from random transforms, and must be the same in every process
        torch.manual_seed(recipe.seed)
        groups = np.array(create_aspect_ratio_groups(data.train, recipe.aspect_ratio_group_factor))
    plan = BatchPlan(groups, recipe.total_batch, recipe.seed)
    source = Source(data.train, parts.transforms if run.transforms else augmentation(recipe.augment), recipe.seed)

    prepare_model(model, recipe, group)
    amp = options.amp is not False and has_float16(group.device)
    if amp:
        first_pass = next(plan.steps(0, recipe.batch_size, group.rank, group.size))[0]
        amp = all(group.gather(float16_works(model, source.batch(first_pass).to(group.device).images)))
    if options.compile and can_compile(group.device):
        compile_model(model)
    scaler = torch.GradScaler(group.device.type, enabled=amp)
    trainer, ema = Trainer(model, make_optimizer(model, recipe), group, scaler), EMA(model, recipe.ema)
    if run.optimizer:  # resuming: the model, and so the EMA, has the scored weights
        model.load_state_dict(run.training_weights or run.model)
        trainer.optimizer.load_state_dict(run.optimizer)
        scaler.load_state_dict(run.scaler or scaler.state_dict())
    for tensors in (run.model, run.training_weights or {}):
        tensors.clear()

    progress = {one.name: getattr(run.progress, one.name) for one in fields(Progress)}
    state = State(**progress, trainer=trainer, steps_per_epoch=plan.steps_per_epoch)
    steps = plan.steps(state.step, recipe.batch_size, group.rank, group.size)
    loader = Loader(group.device, workers, train=source, val=Source(data.val))

    val_batch_size = min(recipe.batch_size, default_batch_size(group.device))
    validator = Validator(data.val, run.classes, group, amp, loader, val_batch_size)
    clock = Clock(started - state.seconds, recipe.time_limit and recipe.time_limit * 60, validator, recipe.seed)
    schedule = Schedule(recipe, ema)
    guard = Guard(data.name_of, bool(run.data and run.data.skip_bad_files))
    console = Console(options.print_freq, None if recipe.open_ended else recipe.epochs, clock.note)
    save = partial(_save, run, ema)
    saving = Checkpoints(save, folder, clock, options.checkpoint_minutes, recipe.keep_epochs, interrupted)
    scoring = Scoring(validator, ema, guard, interrupted)
    callbacks = [clock, schedule, guard, console, *parts.callbacks, Tidying(), *loggers(start, group), saving, scoring]
    if may_cache(data, run.transforms, group.device) and (cache := cache_for(model)):
        callbacks.append(Caching(cache, data, clock, interrupted))

    schedule.on_train_start(state)
    if state.stop and state.step == state.recorded_step:
        group.say("The run is already finished. A larger --epochs, --time-limit or --patience extends it.")
    else:
        if group.is_first:
            write_config(folder, run.config() | {"skipped_files": data.files.skipped if data.files else 0})
        try:
            with closing(loader):
                fit(state, loader.load("train", steps), callbacks)
        except (Stopped, DataLost) as cause:
            saving.save(state, LAST)
            group.gather(None)  # a launcher ends all processes once one has left
            raise type(cause)(messages.stopped(cause, state.step, start, parts, group) * group.is_first) from None
        except torch.OutOfMemoryError as error:
            raise UserError(messages.memory_advice(start, parts, group)) from error
        finally:
            schedule.restore()
        group.say(messages.conclusion(state, start))
    ema.swap()  # the model ends with the weights of last.pth, and with the frozen layers that it came with
    for parameter in trainer.optimizer.param_groups[1]["params"]:
        parameter.requires_grad_(True)
    return state


def prepare_model(model: Any, recipe: Recipe, group: Group) -> None:
    if recipe.sync_bn and group.size > 1:
        # timm's batch norms may hold their activation, which torch's converter would drop.
        timm = sys.modules.get("timm")
        (timm.layers.convert_sync_batchnorm if timm else nn.SyncBatchNorm.convert_sync_batchnorm)(model)
    model.to(group.device).train()


def compile_model(model: Any) -> None:
    """The dense parts. The shapes of the rest depend on the data."""
    model.backbone.compile()
    model.rpn.head.compile()


def make_optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """The first group of parameters is the heads', the second the backbone's."""
    in_body, learning = set(body_of(model).parameters()), [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in learning if (p in in_body) == wanted]} for wanted in (False, True)]
    optimizer: torch.optim.Optimizer
    if recipe.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, recipe.lr, recipe.momentum, weight_decay=recipe.wd, fused=True)
    else:
        optimizer = torch.optim.AdamW(groups, recipe.lr, (recipe.momentum, 0.999), weight_decay=recipe.wd, fused=True)
    if recipe.share_box_regression:
        optimizer.register_step_pre_hook(lambda *_: _sum_over_classes(model))
    return optimizer


def _sum_over_classes(model: Any) -> None:
    """Fitting a box is much the same skill for every class, and rare classes have few examples."""
    for parameter in model.roi_heads.box_predictor.bbox_pred.parameters():
        if parameter.grad is not None:
            by_class = parameter.grad.unflatten(0, (-1, 4))
            by_class.copy_(by_class.sum(dim=0))


def _save(run: Checkpoint, ema: EMA, state: State, path: Path) -> None:
    # Frozen tensors are in both dicts, and in the file once.
    weights, averaged = state.model.state_dict(), {tensor.data_ptr() for tensor in ema.weights}
    training_weights = {key: one.clone() if one.data_ptr() in averaged else one for key, one in weights.items()}
    with ema.applied():
        replace(
            run,
            model=weights,
            training_weights=training_weights if averaged else None,
            optimizer=state.trainer.optimizer.state_dict(),
            scaler=state.trainer.scaler.state_dict(),
            score_threshold=state.score_threshold,
            epoch=state.step // state.steps_per_epoch,
            progress=Progress(**{one.name: getattr(state, one.name) for one in fields(Progress)}),
        ).save(path)


def _test_only(settings: TrainSettings, parts: Parts) -> TrainResult:
    if not (source := settings.resume or settings.init):
        raise UserError("--test-only needs weights to score: give --resume or --init a run or a file.")
    if parts.train_data is not None:
        raise UserError("--test-only scores a --data-path. For a data set of your own, use `train_utils.evaluate`.")
    path = Path(source) / LAST if settings.resume and Path(source).is_dir() else Path(source)
    flags = given(settings) | {"weights_path": path, "min_size": settings.min_size and settings.min_size[-1]}
    saved = read_model(path)
    module = parts.module(saved.num_classes) if saved.settings.custom else None
    scores = validating.validate(part_of(ValidateSettings, flags), module)
    return TrainResult(path if path.is_dir() else path.parent, [scores.coco | scores.voc])
