"""`--set KEY=VALUE`, which reaches any field of the model's settings or of the recipe, so a rare one needs no flag."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import fields
from types import NoneType
from typing import Any, get_args, get_type_hints

from data_utils.errors import UserError
from faster_rcnn.model_settings import ALIASES, LIMITS, ModelSettings
from faster_rcnn.options import converted, flag, to_plain
from train_utils.recipe import Recipe

_DERIVED = ("name", "custom", "total_batch", "open_ended")  # these follow from flags
_MODEL_FIELDS = {name: kind for name, kind in get_type_hints(ModelSettings).items() if name not in _DERIVED}
_MODEL_KEYS = (
    _MODEL_FIELDS | {alias: _MODEL_FIELDS[name] for alias, name in ALIASES.items()} | dict.fromkeys(LIMITS, int)
)
KEYS = _MODEL_KEYS | {name: kind for name, kind in get_type_hints(Recipe).items() if name not in _DERIVED}

_MAY_BE_ZERO = ("box_refinements", "roi_samples", "min_steps", "warm_up_steps", "keep_epochs")
_LENGTHS = {"bbox_reg_weights": 4, "image_mean": 3, "image_std": 3}
_LENGTHS |= dict.fromkeys(("fixed_size", "roi_size", "pre_nms_proposals"), 2)
_SHARES = ("_thresh", "_fraction", "min_score", "first_size")  # the endings of those that lie between 0 and 1


def parse(assignments: Mapping[str, Any] | Iterable[str] | str) -> dict[str, Any]:
    """Read KEY=VALUE words. A value is JSON, such as 3, true, null or [1, 2]; or else text, such as 1,2."""
    if isinstance(assignments, Mapping):
        return dict(assignments)
    values = {}
    for assignment in assignments if isinstance(assignments, list | tuple) else [assignments]:
        key, equals, text = str(assignment).partition("=")
        if not equals:
            raise UserError(f"--set takes KEY=VALUE, such as rois=256, and not {assignment}.")
        try:
            values[key.strip()] = json.loads(text)
        except (ValueError, RecursionError):
            values[key.strip()] = None if text == "None" else text
    return values


def as_word(key: str, value: Any) -> str:
    """Check a value for one of `KEYS`, and write it as KEY=JSON."""
    try:
        value = converted(key, KEYS[key], value)
    except UserError as error:
        raise UserError(str(error).replace(flag(key), key)) from None
    if value is None and NoneType not in get_args(KEYS[key]):
        raise UserError(f"{key} needs a value.")
    if isinstance(value, tuple) and len(value) != _LENGTHS.get(key, len(value)):
        raise UserError(f"{key} takes {_LENGTHS[key]} numbers, with commas between them.")
    for number in value if isinstance(value, tuple) else [value]:
        if isinstance(number, int | float) and not isinstance(number, bool):
            _check_range(key, number)
    return f"{key}={json.dumps(to_plain(value))}"


def of_model(assignments: Iterable[str] | None) -> dict[str, Any]:
    """Return those assignments that are keywords of `ModelSettings.changed`."""
    return {key: value for key, value in parse(assignments or ()).items() if key in _MODEL_KEYS}


def of_recipe(assignments: Iterable[str] | None) -> dict[str, Any]:
    """Return those assignments that are fields of `Recipe`."""
    names = {field.name for field in fields(Recipe)}
    return {key: value for key, value in parse(assignments or ()).items() if key in names}


def _check_range(key: str, number: float) -> None:
    is_count = int in (KEYS[key], *get_args(KEYS[key])) or KEYS[key] in (tuple[int, ...], tuple[int, int])
    least = 1 if is_count and key not in _MAY_BE_ZERO else 0
    if key.endswith(_SHARES) and not 0 <= number <= 1:
        raise UserError(f"{key} must be between 0 and 1, not {number}.")
    if not least <= number < math.inf:
        raise UserError(f"{key} must be {least} or more, not {number}.")
