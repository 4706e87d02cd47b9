"""Label Studio's JSON and JSON-MIN: a list of tasks, whose regions are in percent of the image's sides."""

import base64
import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from data_utils.discovery.listing import RawObject
from data_utils.discovery.paths import suffix_of
from data_utils.discovery.tree import Tree
from data_utils.errors import BadFile
from data_utils.formats.brush import brush_box
from data_utils.formats.fields import class_name, numbers, records, stated_size
from data_utils.formats.multi_image import Document, Entry
from data_utils.formats.shapes import Box, around_points, ellipse, rotated
from data_utils.images.decoding import IMAGE_SUFFIXES
from data_utils.io.files import MAX_DOCUMENT_BYTES, number, read_json
from data_utils.problems import count

Fields = dict[str, Any]
Slot = tuple[str, int | None]  # a key of a task's data, and a position if that holds a list

_SIGN = re.compile(rb'"(result|original_width|annotation_id|total_annotations|rectanglelabels)"\s*:')
_OUTLINE_KEYS = ("x", "y", "width", "height", "radiusX", "rotation", "points", "vertices", "rle")


def find(tree: Tree, files: list[str]) -> list[str]:
    return [path for path in files if re.match(rb"[^[{]*\[\s*\{", head := tree.head(path)) and _SIGN.search(head)]


def parse(path: Path) -> Document:
    by_image: dict[str, list[Fields]] = defaultdict(list)
    try:
        tasks = [(task, _annotations(task)) for task in records(read_json(path, MAX_DOCUMENT_BYTES), "tasks")]
        shown = {result.get("to_name") for _, annotations in tasks for one in annotations for result in one["result"]}
        for position, (task, annotations) in enumerate(tasks, 1):
            for name, own in _by_image(task, annotations, shown, task.get("id", position)).items():
                by_image[name] += own
    except (ValueError, TypeError) as error:
        raise BadFile(path, f"is not a Label Studio export of labelled images: {error}") from error
    several = sum(len(annotations) > 1 for annotations in by_image.values())
    notes = [f"{count(several, 'image')} with several annotations: the ground truth, else the newest, is taken"]
    entries = [_entry(name, annotations) for name, annotations in by_image.items()]
    return Document(entries, notes=notes if several else [], from_label_studio=True)


def _by_image(task: Fields, annotations: list[Fields], shown: set[object], id: object) -> dict[str, list[Fields]]:
    """Share a task's annotations out among its images. `shown` has the names that any region is drawn on."""
    images = _images(task["data"] if isinstance(task.get("data"), dict) else task)
    # A task may also name images that the labeller never saw, such as a thumbnail.
    images = {slot: name for slot, name in images.items() if slot[0] in shown} or images
    if not images and annotations:
        raise ValueError(f"task {id} names no image")
    if len(set(images.values())) <= 1:
        return dict.fromkeys(images.values(), annotations)

    def image_of(result: Fields) -> str | None:
        place = result.get("item_index")
        slots = [slot for slot in images if slot == (result.get("to_name"), place)]
        slots = slots or [slot for slot in images if slot[1] == place]
        if len(slots) != 1 and _is_region(result):
            raise ValueError(f"task {id} has several images, and a region does not say which of them it lies on")
        return images[slots[0]] if slots else None

    return {
        name: [one | {"result": [part for part in one["result"] if image_of(part) == name]} for one in annotations]
        for name in images.values()
    }


def _images(data: Fields) -> dict[Slot, str]:
    """Find a task's images. The project's settings choose their keys, and a key may hold a list of them."""
    values: dict[Slot, object] = {}
    for key, value in data.items():
        if isinstance(value, list):
            values |= {(key, place): item for place, item in enumerate(value)}
        elif key != "file_upload":
            values[key, None] = value
    paths = {slot: _path_in(value) for slot, value in values.items() if isinstance(value, str)}
    return {slot: path for slot, path in paths.items() if suffix_of(path) in IMAGE_SUFFIXES}


def _path_in(address: str) -> str:
    """Take the path out of an address. Local files are /data/local-files/?d=PATH, and others a URL or a path."""
    if cloud := re.search(r"[?&]fileuri=([\w=%+/-]+)", address):
        address = base64.urlsafe_b64decode(unquote(cloud[1]) + "==").decode(errors="replace")
    query = re.search(r"[?&](?:d|filepath)=([^&]+)", address)
    return unquote(query[1]) if query else address.partition("?")[0]


def _annotations(task: Fields) -> list[Fields]:
    """Return what people have submitted: neither skipped tasks nor a model's predictions."""
    if isinstance(task.get("data"), dict):
        annotations = records(task.get("annotations") or task.get("completions") or [], '"annotations"')
        submitted = [one for one in annotations if not (one.get("was_cancelled") or one.get("skipped"))]
        return [one | {"result": records(one.get("result") or [], '"result"')} for one in submitted]
    # JSON-MIN has a record for each annotation, with a list of regions under the name of each control.
    values = [value for field in task.values() if isinstance(field, list) for value in field if isinstance(value, dict)]
    results = []
    for value in values:
        own_labels = [value[key] for key in _label_keys(value) if key not in ("labels", "choices")]
        results.append(value | {"value": value, "id": [*map(value.get, _OUTLINE_KEYS), *own_labels]})
    return [task | {"result": results}] if results or task.get("annotation_id") else []


def _label_keys(value: Fields) -> list[str]:
    """List the keys that may hold a region's class: `rectanglelabels` and its like, then `labels`, then `choices`."""
    return [*(key for key in value if key.endswith("labels") and key != "labels"), "labels", "choices"]


def _is_region(result: Fields) -> bool:
    """Tell whether a result marks a part of an image, and not the whole image or a span of text."""
    value = result.get("value")
    if not isinstance(value, dict) or "start" in value:
        return False
    return any(key in _OUTLINE_KEYS or key.endswith("labels") for key in value)


def _entry(name: str, annotations: list[Fields]) -> Entry:
    if not annotations:
        return Entry(name, None)
    chosen = max(reversed(annotations), key=lambda one: (bool(one.get("ground_truth")), str(one.get("updated_at", ""))))
    regions: dict[str, Fields] = {}  # a shape, its label and its attributes may be results of their own, with one id
    try:
        for position, result in enumerate(chosen["result"]):
            value = result.get("value")
            if isinstance(value, dict):
                key = str(result.get("id") or position)
                regions[key] = result | value | regions.get(key, {})
        objects = [_object(region) for region in regions.values() if _is_region({"value": region})]
    except ValueError as error:
        return Entry(name, [], error=f"a region of {name}: {error}")
    return Entry(name, objects, in_fractions=True)


def _object(region: Fields) -> RawObject:
    names = next((region[key] for key in _label_keys(region) if region.get(key)), None)
    if isinstance(names, list) and len(names) > 1:
        raise ValueError(f"it has the labels {names!r:.80}, and an object can have only one")
    return RawObject(class_name(names[0] if isinstance(names, list) else names), _box(region))


def _box(region: Fields) -> Box | None:
    if "points" in region or "vertices" in region:
        vertices = records(region.get("vertices", []), '"vertices"')
        box = around_points(region.get("points", [numbers(vertex, "x", "y") for vertex in vertices]))
        is_line = "vertices" in region and not region.get("closed")
        return None if box is None or is_line else [value / 100 for value in box]
    if "rle" in region:
        return brush_box(region["rle"], *map(int, numbers(region, "original_width", "original_height")))
    if "x" not in region:
        raise ValueError(f"its kind of shape, {region.get('type', _label_keys(region)[0])!s:.40}, is not known")
    if not region.keys() & {"height", "radiusX"}:  # a keypoint
        return None
    degrees, size = (
        number(region.get("rotation") or 0, "rotation"),
        stated_size(region, "original_width", "original_height"),
    )
    if degrees and not (size and min(size) > 0):
        raise ValueError("it is rotated, but has no original_width and original_height")
    scale = (size if size and degrees else [1, 1]) * 2  # it turns in pixels, not in percent
    keys = ("radiusX", "radiusY") if "radiusX" in region else ("width", "height")
    x, y, width, height = (value * side for value, side in zip(numbers(region, "x", "y", *keys), scale, strict=True))
    is_ellipse = "radiusX" in region
    box = (
        ellipse(x, y, width, height, degrees) if is_ellipse else rotated([x, y, x + width, y + height], degrees, (x, y))
    )
    return [value / side / 100 for value, side in zip(box, scale, strict=True)]
