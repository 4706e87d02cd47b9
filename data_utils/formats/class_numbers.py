"""Which class a number in a YOLO label stands for: it follows the file that states it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_utils.classes import clean_name, read_class_ids, read_classes
from data_utils.discovery.listing import Listing
from data_utils.discovery.paths import folder_of, name_of
from data_utils.discovery.tree import Tree
from data_utils.errors import UserError
from data_utils.formats.data_yaml import DataYaml
from data_utils.io.files import MAX_CONFIG_BYTES, read_json

Names = dict[int, str]

_CLASS_LIST = re.compile(r"(_?classes|labels)\.txt|.*\.names|_darknet\.labels")


@dataclass(frozen=True)
class Hints:
    """What a reader may need besides its files."""

    years: Sequence[str] = ()
    class_file: Path | None = None  # this, and else the next, names the numbers that the data does not
    classes: Sequence[str] | None = None
    data_yaml: DataYaml | None = None
    data_yaml_error: UserError | None = None  # matters only if the labels are YOLO's


def is_class_list(path: str) -> bool:
    return bool(_CLASS_LIST.fullmatch(name_of(path).lower()))


def name_numbers(
    tree: Tree, used: Mapping[str, set[float]], labels: set[str], hints: Hints, listing: Listing
) -> dict[str, Names]:
    """Find the names for each folder of label files, given the numbers that are `used` in it.

    Sets the listing's classes.
    """
    if hints.data_yaml_error:
        raise hints.data_yaml_error
    paths = [path for path in tree.files(".names", ".labels", ".txt") if is_class_list(path) and path not in labels]
    if hints.data_yaml and (names := hints.data_yaml.names):
        by_folder = dict.fromkeys(used or [""], names)
        if others := [path for path in paths if _contradicts(read_class_ids(tree.root / path), names)]:
            listing.notes.append(
                f"{others[0]} numbers the classes otherwise than {hints.data_yaml.path.name}, which counts"
            )
    elif paths or "notes.json" in tree.files(".json"):
        by_folder = _from_lists(tree, paths, used)
    elif hints.class_file:
        by_order = dict(enumerate(read_classes(hints.class_file)))
        readings = [read_class_ids(hints.class_file), by_order]
        by_folder = dict.fromkeys(used, _the_one_that_fits(readings, set().union(*used.values()), hints.class_file))
    else:
        by_folder = {folder: dict(enumerate(hints.classes or ())) for folder in used}
    if not all(by_folder.values()):
        raise UserError(f"{tree.root} has YOLO labels, but no data.yaml or classes.txt that names them; use --classes.")
    longest_first = sorted(by_folder.values(), key=len, reverse=True)
    listing.classes = list(dict.fromkeys(name for names in longest_first for name in names.values()))
    return by_folder


def _from_lists(tree: Tree, paths: list[str], used: Mapping[str, set[float]]) -> dict[str, Names]:
    """Read the names from class lists.

    labelImg keeps one in each folder, and adds to it: one may be the start of another.
    """
    stated = _label_studio_ids(tree)
    lists = {}
    for path in paths:
        numbers = used.get(folder_of(path)) or set().union(*used.values())
        by_line = read_class_ids(tree.root / path)
        readings = [by_line, dict(enumerate(by_line.values()))]  # tools count a blank line, or skip it
        if stated:
            readings = [stated] if set(stated.values()) == set(by_line.values()) else [stated, *readings]
        lists[path] = _the_one_that_fits(readings, numbers, tree.root / path)
    longest = max(lists, key=lambda path: len(lists[path]), default="")
    if not (others := [path for path in lists if not lists[path].items() <= lists[longest].items()]):
        return dict.fromkeys(used, lists.get(longest, stated))
    own = {folder_of(path): names for path, names in lists.items()}
    if len(own) < len(lists) or not all(folder in own or folder_of(folder) in own for folder in used):
        raise UserError(f"{tree.root / others[0]} and {tree.root / longest} number the classes differently.")
    return {folder: own.get(folder) or own[folder_of(folder)] for folder in used}


def _label_studio_ids(tree: Tree) -> Names:
    """Read Label Studio's class numbers from its notes.json.

    Its classes.txt is in the order of the project's settings.
    """
    notes = read_json(tree.root / "notes.json", MAX_CONFIG_BYTES) if "notes.json" in tree.files(".json") else {}
    try:
        return dict(sorted((int(category["id"]), clean_name(category["name"])) for category in notes["categories"]))
    except (KeyError, TypeError, ValueError):  # somebody else's notes
        return {}


def _the_one_that_fits(readings: Sequence[Names], used: set[float], path: Path) -> Names:
    """Choose the reading of a class list that names all numbers in use. If none does, the lines are reported."""
    first, *others = [names for names in readings if used <= names.keys()] or [readings[-1]]
    for other in others:
        if doubtful := sorted(int(number) for number in used if first[int(number)] != other[int(number)]):
            number = doubtful[0]
            raise UserError(
                f"By {path}, class {number} in the labels could be {first[number]!r} or {other[number]!r}. Write the "
                "names as a plain list from class 0 on, without blank lines, or give them in a data.yaml."
            )
    return first


def _contradicts(names: Names, others: Names) -> bool:
    return any(others.get(number, name) != name for number, name in names.items())
