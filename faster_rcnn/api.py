"""The commands as Python functions. Their keywords are the flags' names, with `_` for `-`."""

from typing import TYPE_CHECKING, Any

from faster_rcnn.commands import train as train_command
from faster_rcnn.commands import validate as validate_command
from faster_rcnn.options import from_plain

if TYPE_CHECKING:
    from faster_rcnn.training.run import TrainResult
    from train_utils.scoring import Scores


def train(**options: Any) -> "TrainResult":
    """As `faster-rcnn train`, for example `train(data_path="bccd", epochs=10)`."""
    return train_command.run(from_plain(train_command.Settings, options))


def validate(**options: Any) -> "Scores":
    """As `faster-rcnn validate`, for example `validate(weights_path=run.best, split="test")`."""
    return validate_command.run(from_plain(validate_command.Settings, options))
