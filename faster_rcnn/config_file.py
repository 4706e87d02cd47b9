"""`--config FILE`: flags from YAML, or from a run's config.json. Those on the command line come first."""

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from data_utils.errors import BadFile, UserError
from data_utils.io.files import MAX_LIST_BYTES, read_json, read_yaml
from data_utils.log import log
from faster_rcnn import assignments
from faster_rcnn.model_settings import ALIASES
from faster_rcnn.options import field_names, from_plain
from faster_rcnn.own_models import is_model_file
from faster_rcnn.weights.migrations import flags_of_format_1

T = TypeVar("T")


def settings_from(kind: type[T], flags: Mapping[str, Any]) -> T:
    """Make a command's settings from its flags or keywords, over those of its --config."""
    flags = _by_field(kind, flags)
    stored = {}
    if flags.get("config"):
        path = Path(flags["config"]).expanduser()
        content = _read(path)
        try:
            stored = _by_field(kind, content)
            from_plain(kind, stored)
        except UserError as error:
            raise BadFile(path, str(error)) from None
    merged = stored | flags
    if "set" in stored and "set" in flags:
        merged |= _by_field(kind, {"set": [*stored["set"], *flags["set"]]})
    return from_plain(kind, {name: value for name, value in merged.items() if value != ""})  # as in --resume ''


def run_config(path: Path | None) -> dict[str, Any] | None:
    """Return the content of a --config file if it is a run's config.json."""
    content = _content(path) if path and path.suffix.lower() == ".json" else {}
    return content if _is_a_runs(content) else None


def _by_field(kind: type, values: Mapping[Any, Any]) -> dict[str, Any]:
    """Key the values by their fields. Where there is --set, it collects those that have no flag, and only those."""
    names = field_names(kind)
    values = {_spelled(key): value for key, value in values.items()}
    if "set" not in names:
        return {names.get(key, key): value for key, value in values.items()}
    names |= {"box_nms_thresh": "nms_threshold", "box_detections_per_img": "max_detections"}
    assigned = assignments.parse(values.pop("set", None) or ())
    values |= {_spelled(key): value for key, value in assigned.items()}

    flags, words = {}, {}
    for key, value in values.items():
        if key in names:
            flags[names[key]] = value
        elif key in assignments.KEYS:
            field = ALIASES.get(key, key)
            words[field] = assignments.as_word(field, value)
        else:
            similar = get_close_matches(key, [*names, *assignments.KEYS])
            hint = f"Did you mean {' or '.join(similar)}?" if similar else "`faster-rcnn train --help` lists them."
            raise UserError(f"There is no option {key}. {hint}")
    if words:
        flags["set"] = sorted(words.values())
    return flags


def _spelled(key: object) -> str:
    return str(key).lstrip("-").replace("-", "_")


def _content(path: Path) -> dict[str, Any]:
    content = read_json(path, MAX_LIST_BYTES) if path.suffix.lower() == ".json" else read_yaml(path)
    if not isinstance(content, dict):
        raise BadFile(path, "should hold flags and their values, such as `epochs: 10`")
    return content


def _is_a_runs(content: Mapping[str, Any]) -> bool:
    return "model_settings" in content and isinstance(content.get("settings"), dict)


def _read(path: Path) -> dict[str, Any]:
    """Read the flags of a YAML file, or those that a run was given."""
    flags = content = _content(path)
    if _is_a_runs(content):
        flags = flags_of_format_1(content) if "script" in content["settings"] else content["settings"]
        flags = {name: value for name, value in flags.items() if name not in ("output_dir", "resume", "config")}
        had_own_model = content["model_settings"].get("custom") or content.get("own_losses")
        lacks_model = had_own_model and not is_model_file(flags.get("model"))
        if lacks_model and content["model_settings"].get("custom"):
            flags.pop("model", None)
        if lacks_model or content.get("transforms") or content.get("script"):
            log.warning(f"{path} holds only the run's flags. To repeat its code too, use its own script or program.")
    return {name: value for name, value in flags.items() if value not in (None, "", "~", "null")}
