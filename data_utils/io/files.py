"""Listing a folder, and reading small files from it within a size limit."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from data_utils.errors import BadFile

MB = 1 << 20
MAX_ANNOTATION_BYTES = 32 * MB  # one image's XML or text file: over 100,000 boxes
MAX_DOCUMENT_BYTES = 2048 * MB  # a file for many images; COCO's own largest is under 500 MB
MAX_LIST_BYTES = 256 * MB
MAX_CONFIG_BYTES = 2 * MB  # data.yaml and class lists

_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


def is_litter(name: str) -> bool:
    """Tell whether a file or folder is hidden, or one that an operating system or a file server leaves behind."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def walk(folder: Path) -> Iterator[str]:
    """Yield the files under `folder` as relative paths with "/", litter aside.

    Links are followed, but not in circles.
    """
    pending: list[tuple[str, tuple[Path, ...]]] = [("", ())]
    while pending:
        prefix, above = pending.pop()
        real = (folder / prefix).resolve()
        if any(parent.is_relative_to(real) for parent in above):
            continue
        try:
            with os.scandir(real) as entries:
                for entry in entries:
                    if is_litter(entry.name):
                        continue
                    if entry.is_dir():
                        pending.append((f"{prefix}{entry.name}/", (*above, real)))
                    elif entry.is_file() or entry.is_symlink():  # a broken link is reported when it is opened
                        yield prefix + entry.name
        except OSError as error:
            raise BadFile(folder / prefix, f"cannot be listed ({error.strerror})") from error


def joined_path(root: Path, name: str) -> str:
    """Compute `root / name` without pathlib, which would double the time of a cached start.

    `name` may be on another drive.
    """
    return name if name[1:3] == ":/" else f"{root}/{name}"


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        if (size := path.stat().st_size) > limit:
            raise BadFile(path, f"is {size / MB:,.0f} MB, over the limit of {limit // MB:,} MB for such a file")
        return path.read_bytes()
    except OSError as error:
        raise BadFile(path, f"cannot be read ({error.strerror})") from error


def read_head(path: Path, size: int = 65536) -> bytes:
    """Read the start of a file, enough to tell what kind it is."""
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise BadFile(path, f"cannot be read ({error.strerror})") from error


def read_text(path: Path, limit: int) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadFile(path, "is not UTF-8 text; save it with the encoding UTF-8") from error


def read_lines(path: Path, limit: int) -> list[str]:
    """Read a text file's lines, trimmed. Blank ones stay, so that line numbers hold."""
    return [line.strip() for line in read_text(path, limit).splitlines()]


def read_json(path: Path, limit: int, **options: Any) -> Any:
    try:
        return json.loads(read_bytes(path, limit), **options)
    except UnicodeDecodeError as error:
        raise BadFile(path, "is not UTF-8 text; save it with the encoding UTF-8") from error
    except ValueError as error:
        raise BadFile(path, f"is cut off or not valid JSON ({error})") from error
    except RecursionError as error:
        raise BadFile(path, "is nested hundreds of levels deep, which no annotation file is") from error


def read_yaml(path: Path) -> Any:
    """Read YAML as nothing but strings, lists and dicts, so that classes named `no` or `010` keep their names."""
    try:
        return yaml.load(read_bytes(path, MAX_CONFIG_BYTES), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise BadFile(path, f"is not valid YAML ({' '.join(str(error).split())})") from error
    except RecursionError as error:
        raise BadFile(path, "is nested hundreds of levels deep, which no file of settings is") from error


def number(value: object, what: str) -> float:
    """Return `value` as a finite float, or raise a ValueError that says what `what` is instead."""
    try:
        if isinstance(value, str | int | float) and math.isfinite(result := float(value)):
            return result
    except (ValueError, OverflowError):
        pass
    if value is None or value == "":
        raise ValueError(f"{what} is missing")
    hint = " (write decimals with a point)" if isinstance(value, str) and "," in value else ""
    raise ValueError(f"{what} is {value!r:.40}, not a number{hint}")
