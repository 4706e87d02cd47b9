"""COCO results files: a JSON list of {"image_id", "category_id", "bbox": [x, y, width, height], "score"}."""

import json
import reprlib
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from pycocotools import mask

from data_utils.errors import UserError
from data_utils.io.atomic import atomic_write
from data_utils.io.files import MAX_DOCUMENT_BYTES, read_json
from data_utils.records import AnnotatedImage, Detections
from train_utils.metrics.tables import to_xywh

_KEYS = ("image_id", "category_id", "bbox", "score")
FEW_IMAGES = 5  # on fewer, poor boxes may fit better by chance once they are moved
_LARGEST = 1e15  # no pixel or score comes near it; NaN and infinity fail the same comparison


class _BadEntry(Exception):
    """What is wrong with one entry; the reader adds the file and the entry's number."""


def write_coco_results(
    path: Path, images: Sequence[AnnotatedImage], category_ids: Sequence[int], detections: Sequence[Detections]
) -> None:
    """Write a COCO results file.

    Each entry also has `file_name`, which other tools ignore and which ties it to its image.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(b"[")
        separator = "\n"
        for image, found in zip(images, detections, strict=True):
            where = {"image_id": int(image.id), "file_name": image.path.name}
            boxes = to_xywh(found.boxes.reshape(-1, 4)).tolist()
            for label, box, score in zip(found.labels.tolist(), boxes, found.scores.tolist(), strict=True):
                entry = where | {"category_id": int(category_ids[label - 1]), "bbox": box, "score": score}
                file.write((separator + json.dumps(entry)).encode())
                separator = ",\n"
        file.write(b"\n]\n")


def read_coco_results(
    path: Path, images: Sequence[AnnotatedImage], category_ids: Sequence[int], *, trust_ids: bool = False
) -> list[Detections]:
    """Read the detections of each image. `category_ids[k - 1]` is the file's id of label k.

    `trust_ids` says that the images' ids come from a COCO file, so that a number can mean nothing else.
    """
    entries = _load(path)
    finder = _ImageIndex(list(images), trust_ids)
    labels = {category_id: label for label, category_id in enumerate(category_ids, start=1)}
    if not finder.own_ids:
        finder.settle_numbers(path, entries)

    rows: list[list[list[float]]] = [[] for _ in images]
    for number, entry in enumerate(entries, start=1):
        try:
            _check(entry, labels)
            rows[finder.find(entry)].append([*entry["bbox"], entry["score"], labels[entry["category_id"]]])
        except _BadEntry as problem:
            raise UserError(f"{path}, entry {number}: {problem}") from None
    detections = [_detections(np.array(one, dtype=np.float64).reshape(-1, 6)) for one in rows]
    if cause := _other_box_format(finder.images, detections):
        raise UserError(f"{path}: its boxes seem to be {cause}. A bbox must be [x, y, width, height] in pixels.")
    by_position = finder.by_position and not any("file_name" in e or isinstance(e["image_id"], str) for e in entries)
    if by_position and _fits_the_next_image(finder.images, detections):
        raise UserError(
            f"{path}: its image ids seem to count from 0, since its boxes fit the image after the one that they name. "
            "Count from 1, as `image_id` in VOCDataSet's targets does, or add file_name to the entries."
        )
    return detections


def _fit(images: Sequence[AnnotatedImage], boxes: Sequence[np.ndarray]) -> float:
    """Sum, over the images, the IoU of the first of their `boxes` with the labelled box that it overlaps most."""
    pairs = [(image.boxes, own[:1]) for image, own in zip(images, boxes, strict=False) if len(image.boxes) * len(own)]
    return sum(mask.iou(to_xywh(best), to_xywh(labelled), [0] * len(labelled)).max() for labelled, best in pairs)


def _fits_the_next_image(images: Sequence[AnnotatedImage], detections: Sequence[Detections]) -> bool:
    """Detect ids that count from 0. An id 0 gives those away, unless the first image has no detection."""
    boxes = [found.boxes for found in detections]
    in_use = sum(len(own) > 0 for own in boxes)
    return not len(boxes[-1]) and _fit(images[1:], boxes) > _fit(images, boxes) + in_use / 5


def _other_box_format(images: Sequence[AnnotatedImage], detections: Sequence[Detections]) -> str | None:
    """Name the format that the boxes were written in, if it is clearly not COCO's."""
    boxes = [found.boxes for found in detections]
    if not (in_use := sum(len(own) > 0 for own in boxes)):
        return None
    corners = np.concatenate(boxes)
    written = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    if 0 < written.max() < 2:
        return "fractions of the image's sides"
    best = [own[:1] for own in boxes]
    enough = _fit(images, best) + in_use / 5
    if (written[:, 2:] >= written[:, :2] - 1e-6).all():  # true widths are less than x somewhere, as a rule
        sizes = np.repeat([(image.width, image.height) for image in images], list(map(len, boxes)), axis=0)
        leave_the_image = (corners[:, 2:] > 1.1 * sizes).any(axis=1) & (written[:, 2:] <= 1.01 * sizes).all(axis=1)
        as_corners = [np.hstack([own[:, :2], own[:, 2:] - own[:, :2]]) for own in best]
        if leave_the_image.mean() > 0.5 or _fit(images, as_corners) > enough:
            return "corners, as [x1, y1, x2, y2]"
    as_centres = [own - np.tile(own[:, 2:] - own[:, :2], 2) / 2 for own in best]
    if in_use >= FEW_IMAGES and _fit(images, as_centres) > enough:
        return "given by their centres, as [centre x, centre y, width, height]"
    return None


def _load(path: Path) -> list[Any]:
    entries = read_json(path, MAX_DOCUMENT_BYTES)
    if not isinstance(entries, list):
        raise UserError(f"{path} is not a COCO results file: that is a list of objects with {', '.join(_KEYS)}.")
    return entries


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _LARGEST


def _check(entry: Any, labels: dict[int, int]) -> None:
    if not isinstance(entry, dict):
        raise _BadEntry(f"expected an object with {', '.join(_KEYS)}, not {reprlib.repr(entry)}.")
    for key in _KEYS:
        if key not in entry:
            raise _BadEntry(f"it has no {key}.")
    category, box, score = entry["category_id"], entry["bbox"], entry["score"]
    if type(category) not in (int, float) or category not in labels:
        raise _BadEntry(
            f"category_id {reprlib.repr(category)} is not one of the data's {len(labels)}: {reprlib.repr([*labels])}."
        )
    if not (isinstance(box, list) and len(box) == 4 and all(map(_is_number, box))):
        raise _BadEntry(f"bbox must be four finite numbers, [x, y, width, height], not {reprlib.repr(box)}.")
    if min(box[2:]) < 0:
        raise _BadEntry(f"bbox {box} has a negative size; it must be [x, y, width, height].")
    if not _is_number(score):
        raise _BadEntry(f"score must be a finite number, not {reprlib.repr(score)}.")


def _detections(rows: np.ndarray) -> Detections:
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    corners = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]])
    return Detections(boxes=corners, scores=rows[:, 4], labels=rows[:, 5].astype(np.int64))


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS spells é as e and an accent


class _ImageIndex:
    """Finds which image an entry means: by its `file_name` where it has one, else by its `image_id`."""

    def __init__(self, images: list[AnnotatedImage], trust_ids: bool) -> None:
        self.images = images
        self.own_ids = trust_ids or [image.id for image in images] != list(range(1, len(images) + 1))
        self.by_position = not self.own_ids
        self.by_number = {image.id: position for position, image in enumerate(images)}
        self.by_name = defaultdict(list)
        for position, image in enumerate(images):
            # Some COCO files write their ids in quotes.
            for name in {image.path.name, image.path.stem, *([str(image.id)] if self.own_ids else [])}:
                self.by_name[_composed(name)].append(position)

    def settle_numbers(self, path: Path, entries: list[Any]) -> None:
        """Decide whether image_id 5 is the fifth image or 000005.jpg.

        VOC and YOLO data has no ids. We count its images from 1, while many tools take the number in the file name.
        """
        used = {
            entry["image_id"]
            for entry in entries
            if isinstance(entry, dict) and "file_name" not in entry and _is_number(entry.get("image_id"))
        }
        stems = [image.path.stem.replace("_", "") for image in self.images]  # 2008_000002 is 2008000002 to them
        numbered = [(int(stem), position) for position, stem in enumerate(stems) if stem.isdecimal()]
        by_stem = dict(numbered)
        if len(by_stem) < len(numbered) or not used <= by_stem.keys():
            return
        if not used <= self.by_number.keys():
            self.by_number, self.by_position = by_stem, False
        elif doubtful := [number for number in used if by_stem[number] != self.by_number[number]]:
            number = min(doubtful)
            counted, named = (self.images[table[number]].path for table in (self.by_number, by_stem))
            raise UserError(
                f"{path}: image_id {number} could be image number {number} of the split, {counted.name}, or "
                f'{named.name}. Write the ids as file names, such as "{named.stem}", or add file_name to the entries.'
            )

    def find(self, entry: dict[str, Any]) -> int:
        image_id = entry["image_id"]
        numbered = self.by_number.get(image_id) if type(image_id) in (int, float) else None
        key = "file_name" if "file_name" in entry else "image_id"
        name = entry[key]
        if isinstance(name, str):
            name = _composed(name)
            # A Windows path splits at both kinds of slash.
            candidates = self.by_name.get(name) or self.by_name.get(PureWindowsPath(name).name, [])
        else:
            candidates = [numbered] if key == "image_id" and numbered is not None else []
        if numbered is not None and numbered in candidates:
            return numbered
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            raise _BadEntry(f"{len(candidates)} images go by {name!r}; give the image's id as a number instead.")
        first = self.images[0]
        raise _BadEntry(
            f"{key} {reprlib.repr(name)} is none of the {len(self.images)} images being scored (the first is "
            f"{first.path.name}, with id {first.id}). Was the file made for another split?"
        )
