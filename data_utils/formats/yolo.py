"""YOLO: a text file for each image, with a line for each box, in fractions of the image's sides."""

import re
from collections import Counter
from pathlib import Path

from data_utils.discovery.listing import Listing, RawObject
from data_utils.discovery.pairing import pair, without_spare_files
from data_utils.discovery.paths import folder_of, split_named, stem_of
from data_utils.discovery.tree import Tree
from data_utils.errors import BadFile, UserError
from data_utils.formats.class_numbers import Hints, is_class_list, name_numbers
from data_utils.formats.shapes import around, centred
from data_utils.io.files import MAX_ANNOTATION_BYTES, number, read_lines
from data_utils.io.scan import scan

_NUMBER = rb"[-+]?\.?\d[-+.,\deE]*"
_BOX_LINE = re.compile(rb"(?m)^\W*%s([ \t]+%s){4}" % (_NUMBER, _NUMBER))
_SLACK = 0.5  # how far past the image a fraction may reach before it is taken for pixels


def find(tree: Tree, files: list[str]) -> list[str]:
    """Find the text files that are labels, and not lists or notes. There are none unless one of them holds a box."""

    def holds_box(path: str) -> bool:
        return bool(_BOX_LINE.search(tree.head(path, 1024).replace(b"\0", b"")))

    def is_label(path: str) -> bool:
        if is_class_list(path) or split_named(stem_of(path)):  # unless it is the label of labels.jpg or train.jpg
            return tree.has_image_named(path) and (holds_box(path) or not tree.head(path, 1024).strip())
        return tree.has_image_named(path) or holds_box(path)

    found = list(filter(is_label, files))
    has_names = tree.files(".yaml", ".yml", ".names") or any(map(is_class_list, files))
    return found if has_names or any(map(holds_box, found)) else []


def read(tree: Tree, sources: list[str], hints: Hints) -> Listing:
    parsed = scan(tree.root, sources, parse)
    listing = Listing(pair(tree, sources, {}))
    used: dict[str, set[float]] = {folder_of(source): set() for source in sources}
    for source, rows in parsed.items():
        used[folder_of(source)].update(row[1] for row in (() if isinstance(rows, BadFile) else rows))
    try:
        names = name_numbers(tree, used, set(sources), hints, listing)
    except UserError as error:
        listing.refusal, names = str(error), {}
    has_keypoints = bool(hints.data_yaml and hints.data_yaml.has_keypoints)
    for sample in listing.samples:
        if sample.source is None:
            continue
        try:
            rows = parsed.pop(sample.source)
            if isinstance(rows, BadFile) or listing.refusal:
                raise ValueError(listing.refusal or rows.cause)
            sample.objects = [_object(row, names[folder_of(sample.source)], has_keypoints) for row in rows]
            sample.in_fractions = sample.upright = True
        except ValueError as error:
            sample.error = str(error)
    listing.samples = without_spare_files(listing.samples, {})
    return listing


def mark_background(listing: Listing) -> None:
    """Settle what images without a file are.

    YOLO gives a background image none, and so does a person who has not got to it yet.

    It is background only where most images have labels: in its folder, and in its split.
    """
    by_folder: Counter[str] = Counter()
    for sample in listing.samples:
        if sample.image:
            by_folder[folder_of(sample.image)] += 1 if sample.source else -1
    for samples in listing.splits.values():
        if 2 * sum(sample.source is not None for sample in samples) > len(samples):
            for sample in samples:
                if not (sample.source or sample.labelled_in) and by_folder[folder_of(sample.file)] > 0:
                    sample.objects = ()


def parse(path: Path) -> list[list[float]]:
    """Read each line that is not blank, as its line number and then its numbers."""
    rows = []
    for line_number, line in enumerate(read_lines(path, MAX_ANNOTATION_BYTES), 1):
        try:
            if words := line.partition("#")[0].split():
                rows.append([line_number, *(number(word, f"value {i}") for i, word in enumerate(words, 1))])
        except ValueError as error:
            raise BadFile(path, f"line {line_number}: {error}; a line is `class x y width height`") from error
    return rows


def _object(row: list[float], names: dict[int, str], has_keypoints: bool) -> RawObject:
    line, index, *values = row
    if len(values) in (4, 5) or (has_keypoints and len(values) > 4):  # a fifth value is a score
        values = values[:4]
    elif len(values) < 6 or len(values) % 2:
        raise ValueError(f"line {line} has {len(values) + 1} values; a line is `class x y width height`")
    if (largest := max(map(abs, values))) > 1 + _SLACK:
        raise ValueError(f"line {line}: {largest:g} is not a fraction of the image's side, from 0 to 1")
    if index not in names:
        raise ValueError(f"line {line}: class {index:g} has no name; those from {min(names)} to {max(names)} have")
    # More than four values are a polygon, or the corners of a turned box.
    return RawObject(names[int(index)], centred(*values) if len(values) == 4 else around(values[::2], values[1::2]))
