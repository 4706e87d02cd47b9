"""Everything about a run that is settled before its first step."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from data_utils.dataset import load_for_training
from data_utils.reader import Dataset
from faster_rcnn.commands.train import Settings
from faster_rcnn.options import to_plain
from faster_rcnn.presets import ModelSettings
from train_utils.loop import RunState
from train_utils.recipe import Recipe


@dataclass(frozen=True)
class Plan:
    settings: Settings  # as the user gave them
    folder: Path
    model: ModelSettings
    recipe: Recipe
    classes: tuple[str, ...]
    init: str  # where the first weights came from
    split: dict[str, list[str]] | None  # if the run made its own
    fingerprints: list[str]  # of the training and the validation images
    state: RunState
    weights: dict[str, Any]  # the first weights as "model"; on resuming, all of the checkpoint

    @property
    def resumed(self) -> bool:
        return "optimizer" in self.weights

    def description(self) -> dict[str, Any]:
        """What config.json and every checkpoint say about the run."""
        return {
            "classes": list(self.classes),
            "model_settings": to_plain(self.model),
            "recipe": to_plain(self.recipe),
            "settings": to_plain(with_absolute_paths(self.settings)),
            "init": self.init,
            "fingerprints": self.fingerprints,
            "split": self.split,
        }

    def load_data(self) -> Dataset:
        return load_for_training(self.settings, self.recipe.seed, self.classes, self.split)[0]


def fingerprints(data: Dataset) -> list[str]:
    return [data.splits[side].fingerprint() for side in ("train", "val")]


def with_absolute_paths(settings: Settings) -> Settings:
    """So that a run can be resumed and validated from any working directory."""
    paths: dict[str, Any] = {name: value.resolve() for name, value in vars(settings).items() if isinstance(value, Path)}
    return replace(settings, **paths)
