"""Ultralytics' data.yaml: the class names, and the folders or lists of each split, wherever they are."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_utils.classes import clean_name
from data_utils.discovery.listing import ListedImage, Listing
from data_utils.discovery.paths import by_ending_note, folder_of, parts_of, split_named, split_of_folder
from data_utils.discovery.split_lists import ListReader
from data_utils.discovery.tree import Tree, relative
from data_utils.errors import BadFile, UserError
from data_utils.io.files import (
    MAX_LIST_BYTES,
    is_litter,
    read_head,
    read_lines,
    read_yaml,
)

SUFFIXES = (".yaml", ".yml")


@dataclass
class DataYaml:
    path: Path
    base: Path  # where its relative paths start
    names: dict[int, str]
    has_keypoints: bool
    places: dict[str, list[Path]] = field(default_factory=dict)  # each split's folders and list files
    missing: list[tuple[str, str]] = field(default_factory=list)  # a split, and a path as written
    notes: list[str] = field(default_factory=list)

    def folders(self, root: Path) -> list[str]:
        """List the folders that hold the images and their labels, relative to `root`."""
        images = {folder for places in self.places.values() for one in places for folder in self._image_folders(one)}
        return sorted({relative(f, root) for folder in images for f in (folder, _label_folder(folder)) if f.is_dir()})

    def _image_folders(self, place: Path) -> Iterator[Path]:
        if place.is_dir():
            yield place
            return
        for folder in {folder_of(line.replace("\\", "/")) for line in read_lines(place, MAX_LIST_BYTES)}:
            yield from (start / folder for start in (place.parent, self.base) if folder and _exists(start / folder))

    def splits(self, listing: Listing, tree: Tree) -> dict[str, list[ListedImage]]:
        lists = ListReader(tree, listing, needs_annotation=False)
        splits = {}
        for name, places in self.places.items():
            samples: list[ListedImage] = []
            for place in places:
                if place.is_dir():
                    folders = (relative(folder, tree.root) for folder in (place, _label_folder(place)))
                    below = tuple(folder and f"{folder}/" for folder in folders)
                    samples += [sample for sample in listing.samples if (sample.image or sample.file).startswith(below)]
                else:
                    samples += lists.read(relative(place, tree.root))
            splits[name] = list(dict.fromkeys(samples))
        listing.notes += self.notes
        if "val" in splits and splits["val"] == splits.get("train"):
            del splits["val"]  # the same images for both: there is no validation split
            if len(splits) == 1 and len(splits["train"]) == len(listing.samples):
                splits.clear()
        return splits

    def refuse_missing(self, listing: Listing) -> None:
        """Refuse a split whose folder is missing. Only Roboflow's are excused: it names all three, exported or not."""
        in_splits = {sample for samples in listing.splits.values() for sample in samples}
        has_others = any(sample.source and sample not in in_splits for sample in listing.samples)
        for split, written in self.missing:
            if self.places and (split in ("train", *self.places) or (split == "val" and has_others)):
                raise BadFile(self.path, f"`{split}` names {written}, which is not in {self.base}")


def find_data_yaml(folder: Path) -> DataYaml | None:
    """Find a folder's data.yaml, under whatever name."""
    top = sorted(p for p in folder.iterdir() if p.suffix.lower() in SUFFIXES and p.is_file() and not is_litter(p.name))
    found = [path for path in top if path.stem == "data"] or [path for path in top if b"names" in read_head(path)]
    if len(found) > 1:
        raise UserError(f"Both {found[0]} and {found[1]} describe the data; give one of them as --data-path.")
    return read_data_yaml(found[0]) if found else None


def read_data_yaml(path: Path) -> DataYaml:
    config = read_yaml(path)
    if not isinstance(config, dict):
        raise BadFile(path, "should have the entries train, val and names")
    entries = []
    for key, value in config.items():
        if (split_named(key) or value == f"images/{key}") and value not in ("", "null", "~"):
            for written in value if isinstance(value, list) else [value]:
                if not isinstance(written, str):
                    raise BadFile(path, f"`{key}` should be a folder, a list file, or a list of them")
                entries.append((split_named(key) or key, written.replace("\\", "/")))

    stated = config["path"].replace("\\", "/") if isinstance(config.get("path"), str) else ""
    # People start a relative `path` at the file; Ultralytics at the working directory, then at its datasets folder.
    starts = (path.parent, Path.cwd(), Path.cwd() / "datasets", path.parent / "datasets") if stated else ()
    places = [start / os.path.expanduser(stated) for start in starts]  # noqa: PTH111
    bases = [place.resolve() for place in places if _exists(place)]
    base = next((b for b in bases if not entries or any(_as_written(b, written) for _, written in entries)), None)
    data = DataYaml(path, base or path.parent, _names(path, config), "kpt_shape" in config)

    by_ending = []
    for split, written in entries:
        whole = written if base or not stated or Path(written).is_absolute() else f"{stated}/{written}"
        place = _as_written(data.base, whole)
        if place is None and (place := _by_ending(data.base, whole)):
            by_ending.append((whole, relative(place, data.base)))
        if place is None:
            data.missing.append((split, written))
            data.notes.append(f"{path.name} names {written}, which is not there")
            continue
        data.places.setdefault(split, []).append(place)
        if relative(place, path.parent).startswith(("../", "/")):
            data.notes.append(f"{path.name} takes {split} images from {place.resolve()}")
    data.notes += [f"{path.name}: {note}" for note in by_ending_note(by_ending)]
    return data


def _names(path: Path, config: dict[str, Any]) -> dict[int, str]:
    names = config.get("names") or []
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
    if isinstance(names, str) or not all(str(i).isdecimal() and isinstance(n, str) and n.strip() for i, n in pairs):
        raise BadFile(path, "`names` should be a list of class names, or a name for each class number")
    return dict(sorted((int(index), clean_name(name)) for index, name in pairs))


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (pathlib raises for another user's folder)


def _as_written(base: Path, written: str) -> Path | None:
    """Find a path as it is written, or without its first "../" as Ultralytics does, which Roboflow's exports need."""
    places = (base / os.path.expanduser(path) for path in (written, written.removeprefix("../")))  # noqa: PTH111
    return next(filter(_exists, places), None)


def _by_ending(base: Path, written: str) -> Path | None:
    """Find the longest ending of a path that exists in `base`: its start is often another machine's."""
    parts = parts_of(written)
    for start in range(len(parts)):
        ending = "/".join(parts[start:])
        # "../test/images" may be missing, but it is not "images"
        keeps_split = split_of_folder(ending) or not split_of_folder("/".join(parts[-2:]))
        if keeps_split and _exists(base / ending):
            return base / ending
    return None


def _label_folder(images: Path) -> Path:
    """Return the folder of labels for a folder of images: the last "images" in its path becomes "labels"."""
    before, found, after = f"{images.as_posix()}/".rpartition("/images/")
    return Path(f"{before}/labels/{after}") if found else images
