"""The options of every command that loads a trained detector."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from faster_rcnn.options import require_at_least
from train_utils.run_folder import newest_weights


@dataclass(frozen=True, kw_only=True)
class WeightsSettings:
    weights_path: Annotated[Path | None, "a weights file or a run's folder; unset: the newest run's best.pth"] = None
    model: Annotated[str | None, "for other people's weights: the model, if the guess from the tensors is wrong"] = None
    classes: Annotated[Path | None, "a JSON file of class names, for weights that do not name theirs"] = None
    min_size: Annotated[int | None, "the shorter side of the model's input; unset: as it was validated"] = None
    max_size: Annotated[int | None, "the limit for the longer side"] = None
    max_detections: Annotated[int | None, "the most detections in one image"] = None

    def __post_init__(self) -> None:
        require_at_least(self, 32, "min_size", "max_size")
        require_at_least(self, 1, "max_detections")

    def weights(self) -> Path:
        return self.weights_path or newest_weights()

    def model_changes(self) -> dict[str, Any]:
        return {"min_size": self.min_size, "max_size": self.max_size, "max_detections": self.max_detections}


@dataclass(frozen=True, kw_only=True)
class InferenceSettings(WeightsSettings):
    device: Annotated[str | None, "cpu, cuda or cuda:1; unset: CUDA if present"] = None
    amp: Annotated[bool, "mixed precision on a GPU"] = True
