"""`train`: its options. The work is in `faster_rcnn.training`, which is slow to import."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from data_utils.errors import UserError
from data_utils.settings import DataSettings
from faster_rcnn.options import HIDDEN, require_at_least
from faster_rcnn.presets import PRESETS, Norm, RoIPool

if TYPE_CHECKING:
    from faster_rcnn.training.run import TrainResult

Script = Literal["train_mobilenet", "train_resnet50_fpn", "train_multi_GPU"]


@dataclass(frozen=True, kw_only=True)
class Settings(DataSettings):
    """Train a detector. What is not set comes from the recipe, and the run's config.json records it."""

    model: Annotated[str | None, f"{', '.join(PRESETS)}, or timm:NAME"] = None
    init: Annotated[str | None, "the weights to start from: coco, imagenet, none, or a file"] = None
    recipe: Annotated[Literal["classic", "tuned"] | None, "the published recipe of the root scripts, or ours"] = None
    output_dir: Annotated[Path | None, "the run's folder; unset: save_weights/<model>-<time>"] = None
    resume: Annotated[Path | None, "a run's folder or checkpoint to continue; needs no other flag"] = None
    num_classes: Annotated[int | None, "checked against the data; without the background"] = None

    epochs: Annotated[int | None, "scales the whole schedule; with --resume, extends the run"] = None
    time_limit: Annotated[float | None, "minutes for the whole run, evaluations included"] = None
    start_epoch: Annotated[int | None, "enter the schedule after this many epochs, for weights from --init"] = None
    patience: Annotated[int | None, "stop after this many evaluations without a better AP"] = None
    batch_size: Annotated[int | None, "images in one pass of one process"] = None
    accumulate: Annotated[int | None, "passes for each update: a large batch on a small GPU"] = None
    lr: Annotated[float | None, "the learning rate; unset, it follows the total batch"] = None
    momentum: Annotated[float | None, "SGD's momentum, or AdamW's first beta"] = None
    wd: Annotated[float | None, "weight decay"] = None
    lr_steps: Annotated[tuple[float, ...] | None, "the epochs after which the rate is multiplied by --lr-gamma"] = None
    lr_gamma: Annotated[float | None, "the factor of each of --lr-steps"] = None
    aspect_ratio_group_factor: Annotated[int | None, "how finely batches are grouped by shape; -1: not at all"] = None
    seed: Annotated[int | None, "for the first weights, the order of the images, and a split made here"] = None

    min_size: Annotated[tuple[int, ...] | None, "the shorter side; of several, evaluation takes the last"] = None
    max_size: Annotated[int | None, "the limit for the longer side"] = None
    norm: Annotated[Norm | None, "whether the backbone's batch-norm statistics follow the training batches"] = None
    roi_pool: Annotated[RoIPool | None, "a RoI bin: mean of 4 samples, their maximum, or quantised RoIPool"] = None
    max_detections: Annotated[int | None, "an image; unset: 100, or more if the data needs it"] = None

    device: Annotated[str | None, "cpu, cuda, cuda:1, or several GPUs as 0,1; unset: CUDA if present"] = None
    amp: Annotated[bool | None, "mixed precision on a GPU; on unless --no-amp"] = None
    sync_bn: Annotated[bool, "batch-norm statistics over all GPUs"] = False
    compile: Annotated[bool | None, "compile the backbone and the RPN head: a slow start, for long GPU runs"] = None
    workers: Annotated[int | None, "loader processes; unset: up to 8 for a GPU, none for the CPU"] = None
    checkpoint_minutes: Annotated[float, "the time between checkpoints within an epoch"] = 3
    tensorboard: Annotated[bool | None, "also log the curves for TensorBoard"] = None
    script: Annotated[Script | None, HIDDEN] = None  # the root script whose model and recipe are the defaults

    def __post_init__(self) -> None:
        counts = ("num_classes", "epochs", "patience", "batch_size", "accumulate", "max_detections")
        require_at_least(self, 1, *counts)
        require_at_least(self, 32, "min_size", "max_size")
        require_at_least(self, 0, "start_epoch", "momentum", "wd", "lr_steps", "seed", "workers", "checkpoint_minutes")
        require_at_least(self, 0, "time_limit", "lr", "lr_gamma", exclusive=True)
        require_at_least(self, -1, "aspect_ratio_group_factor")
        if self.momentum is not None and self.momentum >= 1:
            raise UserError(f"--momentum must be less than 1, not {self.momentum}.")


def run(settings: Settings) -> "TrainResult":
    started = time.monotonic()  # importing torch counts towards a time limit
    from faster_rcnn.training.run import train

    return train(settings, started)
