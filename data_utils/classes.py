"""Class lists, and matching the names in annotations to one."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from data_utils.errors import BadFile
from data_utils.io.files import MAX_CONFIG_BYTES, read_json, read_lines

VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable"),
    *("dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)

CLASS_FILE = "pascal_voc_classes.json"

_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1b\u200b\ufeff\ud800-\udfff]")


def clean_name(name: str) -> str:
    """Strip a class name of stray white space and invisible characters, and give accented letters one encoding."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", name).split()))


def is_background(name: str) -> bool:
    return name.strip("_").casefold() == "background"


def class_names(classes: str | os.PathLike[str] | Sequence[str] | None) -> tuple[str, ...] | None:
    """Read the value of --classes, which is a file of names or the names themselves."""
    if isinstance(classes, str | os.PathLike):
        return read_classes(Path(classes))
    return None if classes is None else tuple(classes)


def edited_class_file(scripts: Path) -> Path | None:
    """Find pascal_voc_classes.json in the working directory or else in `scripts`, unless it holds VOC's twenty."""
    for path in (Path(CLASS_FILE), scripts / CLASS_FILE):
        if path.is_file():
            return None if read_classes(path) == VOC_CLASSES else path
    return None


def read_classes(path: Path | str) -> tuple[str, ...]:
    """Read a file's class names in label order, without a background that comes first."""
    names = list(read_class_ids(Path(path)).values())
    if names and is_background(names[0]):
        del names[0]
    if not names:
        raise BadFile(path, "holds no class names")
    if len(set(names)) < len(names):
        raise BadFile(path, f"names {next(name for name in names if names.count(name) > 1)!r} twice")
    return tuple(names)


def read_class_ids(path: Path) -> dict[int, str]:
    """Read the names by id, from JSON ({"name": id}, {"id": name} or a list) or from text with a name on each line."""
    if path.suffix.lower() in (".txt", ".names", ".labels"):
        return {id: name for id, line in enumerate(read_lines(path, MAX_CONFIG_BYTES)) if (name := clean_name(line))}
    # Objects arrive as tuples of pairs, so that a name written twice is not silently dropped.
    entries = read_json(path, MAX_CONFIG_BYTES, object_pairs_hook=tuple)
    by_id = (
        _by_id(path, entries)
        if isinstance(entries, tuple)
        else dict(enumerate(entries if isinstance(entries, list) else [None]))
    )
    if not all(isinstance(name, str) and name.strip() for name in by_id.values()):
        raise BadFile(path, 'should hold class names, as {"cat": 1, "dog": 2} or ["cat", "dog"]')
    return {id: clean_name(str(by_id[id])) for id in sorted(by_id)}


def _by_id(path: Path, pairs: Sequence[tuple[str, object]]) -> dict[int, object]:
    if all(str(value).strip().isdecimal() for _, value in pairs):
        by_id: dict[int, object] = {int(str(value)): name for name, value in pairs}
    elif all(key.strip().isdecimal() for key, _ in pairs):
        by_id = {int(key): name for key, name in pairs}
    else:
        raise BadFile(path, 'should give each class a whole number, as {"cat": 1, "dog": 2}')
    if len(by_id) < len(pairs):
        raise BadFile(path, "gives two classes the same id")
    return by_id


def match_names(names: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Find the label of each name that is in `classes`.

    Case counts only where the list itself tells classes apart by it.
    """
    exact = {clean_name(name): label for label, name in enumerate(classes, 1)}
    loose = {group[0].casefold(): exact[group[0]] for group in by_spelling(exact) if len(group) == 1}
    return {name: label for name in names if (label := exact.get(name) or loose.get(name.casefold()))}


def by_spelling(names: Iterable[str]) -> list[list[str]]:
    """Group the names that differ from each other only in case."""
    groups = defaultdict(list)
    for name in names:
        groups[name.casefold()].append(name)
    return list(groups.values())
