"""Splits that come from lists of names, or from the folders that files lie in."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from data_utils.discovery.listing import ListedImage, Listing
from data_utils.discovery.paths import (
    PathIndex,
    by_ending_note,
    fold,
    folder_of,
    is_as_written,
    split_named,
    split_of,
    stem_of,
)
from data_utils.discovery.split_folders import splits_from_folders
from data_utils.discovery.tree import Tree
from data_utils.errors import BadFile
from data_utils.io.files import MAX_LIST_BYTES, read_lines

NO_SPLITS = "all"
UNLISTED = "unlisted"
DEFAULT_SUBSET = "default"  # CVAT's name for a task without subsets

_FLAG = re.compile(r"\s+(-1|0|1)$")  # a per-class list says after each name whether the image shows that class
_FLAGGED_START = re.compile(rb"\s*[^\r\n]*\S[ \t]+(-1|0|1)[ \t]*([\r\n]|$)")


class ListReader:
    """Turns the lines of a list into samples, whether they are stems, file names or whole paths."""

    def __init__(self, tree: Tree, listing: Listing, needs_annotation: bool) -> None:
        self.tree, self.listing, self.needs_annotation = tree, listing, needs_annotation
        self.samples = listing.samples
        self._by_ending: list[tuple[str, str]] = []

    @cached_property
    def by_path(self) -> dict[str, ListedImage]:
        by_path = {sample.image or sample.file: sample for sample in self.samples}
        # An annotation whose image has another stem answers to both.
        return by_path | {s.file: s for s in self.samples if s.image and s.file.endswith(".xml") and _renamed(s)}

    @cached_property
    def index(self) -> PathIndex:
        return PathIndex(self.by_path)

    def read(self, path: str) -> list[ListedImage]:
        try:
            lines = read_lines(self.tree.root / path, MAX_LIST_BYTES)
        except BadFile as error:
            return [ListedImage(self.tree, None, path, error=error.cause)]
        samples = (self._sample(path, number, line) for number, line in enumerate(lines, 1) if line)
        found = list(dict.fromkeys(filter(None, samples)))
        self.listing.notes += [f"{path}: {note}" for note in by_ending_note(self._by_ending)]
        self._by_ending.clear()
        return found

    def _sample(self, path: str, line_number: int, line: str) -> ListedImage | None:
        existing = self.tree.existing_image(line, path)
        found = [existing] if existing and existing in self.by_path else []
        found = found or self.index.find(line) or self.index.find(_FLAG.sub("", line).strip("\"'"))
        if len(found) > 1:
            found = [name for name in found if self.by_path[name].source] or found
            found = [name for name in found if split_of(name) == split_named(stem_of(path))] or found
        if not found and line.startswith("#"):
            return None
        if len(found) != 1:
            cause = f"could be {found[0]} or {found[1]}" if found else "has neither an image nor an annotation file"
            return ListedImage(self.tree, None, path, error=f"line {line_number}: {line!r:.200} {cause}")
        sample = self.by_path[found[0]]
        if found[0] != existing and not is_as_written(found[0], line):
            self._by_ending.append((line, found[0]))
        if sample.source is None and self.needs_annotation:
            sample.error = f"is listed in {path}, but its annotation file is missing"
        return sample


def assign_splits(
    listing: Listing,
    tree: Tree,
    named: dict[str, list[ListedImage]],
    held_out: Mapping[ListedImage, str],
    needs_annotation: bool,
) -> None:
    """Complete `listing.splits`. What the format itself declares comes first, then lists, then folders.

    The splits `named` in a data.yaml take the place of folders. `held_out` has the splits of labels in other formats.
    """
    if "val" not in listing.splits:
        listed = _from_lists(listing, ListReader(tree, listing, needs_annotation))
        in_lists = {sample for samples in listed.values() for sample in samples}
        others = listing.splits or named or splits_from_folders(listing)
        listing.splits = listed | {n: s for n, s in others.items() if n not in listed and in_lists.isdisjoint(s)}
    in_splits = {sample for samples in listing.splits.values() for sample in samples}
    home_of_the_rest = UNLISTED if listing.splits else "train" if held_out else NO_SPLITS
    for sample, split in held_out.items():
        if sample not in in_splits:
            listing.splits.setdefault(split, []).append(sample)
    if rest := [sample for sample in listing.samples if sample not in in_splits and sample not in held_out]:
        listing.splits.setdefault(home_of_the_rest, []).extend(rest)


def training_split(splits: Collection[str]) -> str | None:
    """Choose the split to train on when none is named, which is never the test images."""
    others = [name for name in splits if name not in ("val", "test", UNLISTED)]
    choices = ("train", "trainval", *(others if len(others) == 1 else ()), *(() if others else (UNLISTED,)))
    return next((name for name in choices if name in splits), None)


def list_folder(tree: Tree) -> Path:
    """Decide where new lists belong: beside the old ones, else in VOC's place for them, else at the top."""
    folders = {folder_of(path).lower(): folder_of(path) for path in tree.files(".txt")}
    if known := folders.get("imagesets/main") or folders.get("imagesets"):
        return tree.root / known
    has_top_lists = any("/" not in path and split_named(stem_of(path)) for path in tree.files(".txt"))
    is_voc = any(path.lower().startswith("annotations/") for path in tree.files(".xml"))
    return tree.root / "ImageSets" / "Main" if is_voc and not has_top_lists else tree.root


def list_lines(samples: Sequence[ListedImage], splits: Mapping[str, Sequence[ListedImage]]) -> dict[str, list[str]]:
    """Make each split's list: of VOC's bare stems where they are enough, and otherwise of paths."""
    stems = Counter(fold(stem_of(sample.name)) for sample in samples)

    def line(sample: ListedImage) -> str:
        is_plain = sample.file.endswith(".xml") and stems[fold(stem_of(sample.name))] == 1
        return stem_of(sample.name) if is_plain else sample.name

    return {name: [line(sample) for sample in split] for name, split in splits.items()}


def _from_lists(listing: Listing, reader: ListReader) -> dict[str, list[ListedImage]]:
    plain, per_class = _find_lists(reader.tree, {sample.source for sample in listing.samples})
    if list(plain) == [DEFAULT_SUBSET]:
        plain.clear()
    splits = {name: reader.read(path) for name, path in plain.items()}
    for name, paths in per_class.items():
        if name not in plain:
            splits[name] = list(dict.fromkeys(sample for path in paths for sample in reader.read(path)))
    if "train" in splits and "train" not in plain:
        # Where each class was split on its own, an image can be on both sides.
        held_out = set(splits.get("val", ()))
        splits["train"] = [sample for sample in splits["train"] if sample not in held_out]
    default = splits.pop(DEFAULT_SUBSET, [])
    if rest := set(default).difference(*splits.values()):  # `split` may have shared out all of them since
        splits[DEFAULT_SUBSET] = [sample for sample in default if sample in rest]
    test = splits.get("test", [])
    if listing.is_devkit and 2 * sum(s.objects is None and s.file[-4:] != ".xml" for s in test) > len(test):
        # From 2008 on, the challenge published its test lists without their labels.
        listing.notes.append(f"{reader.tree.root.name} has no labels for its test list, which is left out")
        withheld = set(splits.pop("test")).difference(*splits.values())
        listing.samples = [sample for sample in listing.samples if sample not in withheld]
    return {name: samples for name, samples in splits.items() if samples}


def _find_lists(tree: Tree, annotations: set[str | None]) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Find the list file of each split, and the per-class lists of each, such as cat_train.txt."""
    by_folder = defaultdict(list)
    for path in tree.files(".txt"):
        if path not in annotations:
            by_folder[folder_of(path).lower()].append(path)
    paths = by_folder["imagesets/main"] or by_folder["imagesets"]
    for folder in ("", "splits", "split", "lists"):
        paths = paths or [path for path in by_folder[folder] if split_named(stem_of(path))]
    plain, per_class = {}, defaultdict(list)
    for path in paths:
        stem = stem_of(path)
        if split := split_named(stem):
            plain[split if split not in plain or stem == split else stem] = path
        elif not _FLAGGED_START.match(tree.head(path, 1024)):
            plain[stem] = path
        elif split := split_named(stem.rpartition("_")[2]):
            per_class[split].append(path)
    return plain, per_class


def _renamed(sample: ListedImage) -> bool:
    return fold(stem_of(sample.image or "")) != fold(stem_of(sample.file))
