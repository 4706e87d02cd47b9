"""From --data-path to one listing: where each data set starts, and which files it has."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from data_utils.discovery.listing import Listing
from data_utils.discovery.paths import split_named, suffix_of
from data_utils.discovery.tree import VOC_YEAR, Tree, relative
from data_utils.errors import UserError
from data_utils.formats import data_yaml, supported
from data_utils.formats.class_numbers import Hints
from data_utils.formats.detect import read_labels
from data_utils.images.decoding import IMAGE_SUFFIXES
from data_utils.io.files import is_litter, walk
from data_utils.merging import align_splits, joined
from data_utils.settings import DataSettings

_DATA_SUFFIXES = IMAGE_SUFFIXES | supported.SUFFIXES | {*data_yaml.SUFFIXES, ".names"}
_TOP_OF_A_DATA_SET = re.compile(r"(.+?)/(ImageSets/.*|labelmap\.txt|data\.yaml|obj\.names|annotations/instances_.*)")


def list_data(settings: DataSettings, hints: Hints) -> Listing:
    """List every sample of the data, in its splits."""
    paths = list({path.resolve(): path for path in (p.expanduser().absolute() for p in settings.data_paths)}.values())
    names = [path.resolve().parent.name if path.is_file() else path.resolve().name for path in paths]
    if len(set(names)) < len(names):
        names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
    listings = {}
    for name, path in zip(names, paths, strict=True):
        if not path.exists():
            raise UserError(f"{path} does not exist; --data-path is the folder of the data set.")
        prefix = f"{name}/" if len(paths) > 1 else ""
        as_background = settings.unlabelled_as_background
        if path.is_file():
            listings[name] = _read_file(path, prefix, hints, as_background)
        else:
            roots = _roots(path, settings.year)
            prefixes = [f"{prefix}{root.name}/" for root in roots] if len(roots) > 1 else [prefix]
            listings[name] = joined(
                [_read_folder(*year, hints, as_background) for year in zip(roots, prefixes, strict=True)]
            )
    if len(listings) > 1:
        align_splits(listings)
    return joined(list(listings.values()))


def _roots(folder: Path, years: Sequence[str]) -> list[Path]:
    """Find the folder that the data set starts in, or one for each year of a VOCdevkit."""
    try:
        entries = sorted(entry for entry in folder.iterdir() if not is_litter(entry.name))
    except OSError as error:
        raise UserError(f"{folder} cannot be listed ({error.strerror}).") from error
    folders = {entry.name.lower(): entry for entry in entries if entry.is_dir()}
    if "vocdevkit" in folders:
        return _roots(folders["vocdevkit"], years)
    if there := {match[1]: entry for name, entry in folders.items() if (match := VOC_YEAR.fullmatch(name))}:
        if missing := [str(year) for year in years if str(year) not in there]:
            raise UserError(f"{folder} has no VOC{missing[0]}; --year can be {', '.join(there)}.")
        return [there[str(year)] for year in dict.fromkeys(years or ["2012" if "2012" in there else max(there)])]
    if folder.name.lower() == "annotations" and not any(e.suffix.lower() in IMAGE_SUFFIXES for e in entries):
        return [folder] if folders else [folder.parent]
    files = [entry for entry in entries if not entry.name.lower().startswith(("readme", "licen"))]
    if len(folders) == 1 and not any(entry.suffix.lower() in _DATA_SUFFIXES for entry in files):
        [(name, only)] = folders.items()
        if not split_named(name) and name != "annotations":  # the folder that unzipping adds
            return _roots(only, years)
    return [folder]


def _read_folder(root: Path, prefix: str, hints: Hints, unlabelled_as_background: bool) -> Listing:
    try:
        hints = replace(hints, data_yaml=data_yaml.find_data_yaml(root))
        named = hints.data_yaml.folders(root) if hints.data_yaml else []
    except UserError as error:
        hints, named = replace(hints, data_yaml=None, data_yaml_error=error), []
    tree = Tree(root, prefix, ["", *named])
    if not named:
        _refuse_nested_data_sets(tree)
    return read_labels(tree, hints, None, unlabelled_as_background)


def _read_file(path: Path, prefix: str, hints: Hints, unlabelled_as_background: bool) -> Listing:
    if path.suffix.lower() in data_yaml.SUFFIXES:
        config = data_yaml.read_data_yaml(path)
        hints, named = replace(hints, data_yaml=config), config.folders(config.base)
        is_apart = named and config.names and all(folder.startswith("../") for folder in named)
        tree = Tree(config.base, prefix, named if is_apart else ["", *named])
    elif path.suffix.lower() in supported.SUFFIXES - {".txt"}:
        tree = Tree(path.parent.parent if _images_lie_above(path.parent) else path.parent, prefix)
    else:
        kinds = "a folder (unpack an archive first), a data.yaml, or a JSON, XML or CSV file of labels"
        raise UserError(f"{path} is a file; --data-path is {kinds}.")
    return read_labels(tree, hints, relative(path, tree.root), unlabelled_as_background)


def _images_lie_above(folder: Path) -> bool:
    """Tell whether a label file's folder is one such as `annotations`, with the images in a folder beside it."""
    if folder.name.lower() == "annotations":
        return True
    has_images_beside = any((folder.parent / name).is_dir() for name in ("images", "JPEGImages", "train"))
    return has_images_beside and not any(suffix_of(path) in IMAGE_SUFFIXES for path in walk(folder))


def _refuse_nested_data_sets(tree: Tree) -> None:
    """Refuse to read a folder of data sets, or a project folder with the demo's data in it, as one data set."""
    matches = map(_TOP_OF_A_DATA_SET.fullmatch, tree.files(".txt", ".yaml", ".names", ".json"))
    tops = {match[1] for match in matches if match}
    if inner := sorted(top for top in tops if not split_named(top) and top.lower() not in ("labels", "annotations")):
        claimed = supported.claim(tree, [path for path in tree.files(".json", ".xml", ".csv") if "/" not in path])
        inner += [path for format, paths in claimed.items() if not format.per_image for path in paths]
        choices = "".join(f"\n  {tree.root / top}" for top in inner[:10])
        raise UserError(f"{tree.root} is not one data set, but holds some. Give one or more as --data-path:{choices}")
