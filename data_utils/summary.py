"""What `check` says about a data set."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from data_utils.problems import Kind, by_kind, count
from data_utils.reader import Dataset, Reader
from data_utils.splitting import shared_images


def describe(reader: Reader, dataset: Dataset) -> Iterator[str]:
    """Yield the lines that describe a data set: counts, box sizes, then every problem by file."""
    yield f"{dataset.format} data in {', '.join(map(str, dataset.roots))}"
    yield from dataset.remarks
    if dataset.splits:
        yield from ("", *_counts(dataset), "", *_box_sizes(dataset))
    for (first, second), pairs in shared_images(reader, reader.listing.splits).items():
        yield f"\nWarning, {count(len(pairs), 'image')} in both {first} and {second}, or with a copy there"
        for one, other in pairs:
            yield f"  {one.name}" if one.name == other.name else f"  {one.name} = {other.name}"
    for kind, problems in reversed(by_kind(dataset.problems).items()):  # the worst last, where the eye is
        heading = "Error, {}: unreadable or missing" if kind is Kind.BAD else "Warning, {}: " + kind.value
        yield "\n" + heading.format(count(len(problems), "file"))
        yield from (f"  {problem}" for problem in problems)
    if dataset.class_error:
        yield f"\nError: {dataset.class_error}"


def training_counts(dataset: Dataset) -> str:
    train, val = (dataset.splits[side].object_counts for side in ("train", "val"))
    background = f"{(train == 0).sum()} and {(val == 0).sum()} of them background"
    return f"{len(train)} training and {len(val)} validation images ({background})"


def _counts(dataset: Dataset) -> Iterator[str]:
    columns = []
    for images in dataset.splits.values():
        boxes, shown_in = np.zeros((2, len(dataset.classes) + 1), int)
        background = difficult = crowd = 0
        for image in images:
            np.add.at(boxes, image.labels, 1)
            shown_in[image.labels] += 1  # once for a class, however often it is repeated
            background += not len(image.labels)
            difficult += image.difficult.sum()
            crowd += image.crowd.sum()
        by_class = [f"{n:,} in {m:,}" if n else "0" for n, m in zip(boxes[1:], shown_in[1:], strict=True)]
        columns.append([*(f"{n:,}" for n in (len(images), background, boxes.sum(), difficult, crowd)), "", *by_class])
    names = ["images", "  background", "boxes", "  difficult", "  crowd", "boxes in images"]
    names += [f"  {name}" for name in dataset.classes]
    return _table([["", *dataset.splits], *zip(names, *columns, strict=True)])


def _box_sizes(dataset: Dataset) -> Iterator[str]:
    sides: dict[int, list[float]] = defaultdict(list)
    seen = set()
    for image in (image for images in dataset.splits.values() for image in images):
        if image.path not in seen:
            seen.add(image.path)
            roots = np.sqrt((image.boxes[:, 2:] - image.boxes[:, :2]).prod(axis=1))
            for label, side in zip(image.labels.tolist(), roots.tolist(), strict=True):
                sides[label].append(side)
    rows = [["box side, sqrt(w * h)", "least", "median", "most", "under 32", "32 to 96", "over 96"]]
    for label, values in sorted(sides.items()):
        spread = (f"{value:,.0f}" for value in np.percentile(values, (0, 50, 100)))
        shares = (f"{n / len(values):.0%}" for n in np.histogram(values, (0, 32, 96, np.inf))[0])
        rows.append([f"  {dataset.classes[label - 1]}", *spread, *shares])
    yield from _table(rows)
    sizes = np.concatenate([images.sizes for images in dataset.splits.values()])
    least, most = (" x ".join(map(str, sizes[pick(sizes.prod(axis=1))])) for pick in (np.argmin, np.argmax))
    yield f"Images are {least}" if least == most else f"Images range from {least} to {most}"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    def width(text: str) -> int:  # a terminal gives a Chinese character two cells
        return len(text) + sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)

    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        padded = (" " * (wide - width(cell) + 3) + cell for cell, wide in zip(cells, widths[1:], strict=True))
        yield (name + " " * (widths[0] - width(name)) + "".join(padded)).rstrip()
