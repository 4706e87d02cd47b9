"""COCO: a JSON file for each split."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pycocotools import mask as masks

from data_utils.classes import clean_name, is_background
from data_utils.discovery.listing import RawObject
from data_utils.discovery.paths import name_of
from data_utils.discovery.tree import Tree
from data_utils.errors import BadFile
from data_utils.formats.fields import is_true, records, stated_size
from data_utils.formats.multi_image import Document, Entry
from data_utils.formats.shapes import around, rotated, rotation_attribute
from data_utils.io.files import MAX_DOCUMENT_BYTES, number, read_json
from data_utils.problems import count

_EDITION = re.compile(r"instances_\w+(20\d\d)\.json")
_COCO_NAME = re.compile(r"instances_.*|.*\.coco\.json|(train|val|valid|test)\.json")


def find(tree: Tree, files: list[str]) -> list[str]:
    found = [path for path in files if _is_coco(tree, path)]
    if any(name_of(path).startswith("instances_") for path in found):  # the official layout has other tasks' files too
        found = [path for path in found if not name_of(path).startswith(("captions_", "person_", "image_", "stuff_"))]
    return found


def of_one_edition(files: list[str], years: Sequence[str]) -> list[str]:
    """Keep the files of one COCO edition. Editions split the same images differently, and would leak val into train."""
    editions = {path: match[1] for path in files if (match := _EDITION.fullmatch(name_of(path)))}
    wanted = set(years) & set(editions.values()) or {max(editions.values(), default="")}
    return [path for path in files if path not in editions or editions[path] in wanted]


def _is_coco(tree: Tree, path: str) -> bool:
    head = tree.head(path)
    lists = set(re.findall(rb'"(images|annotations|categories)"\s*:\s*\[', head))
    if (tree.root / path).stat().st_size == len(head):
        lists.discard(b"categories")  # Label Studio's notes.json, beside YOLO labels, has only those
    return bool(_COCO_NAME.fullmatch(name_of(path)) or (lists and re.match(rb"[^[{]*\{", head)))


def parse(path: Path) -> Document:
    content = read_json(path, MAX_DOCUMENT_BYTES, object_hook=_without_mask)
    content = content if isinstance(content, dict) else {}
    info = content.get("info")
    from_label_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"
    try:
        images, annotations, categories = (
            records(content.get(key), f'"{key}"') for key in ("images", "annotations", "categories")
        )
        names, by_image = _category_names(categories), _by_image(images)
        strays = [one for one in annotations if _key(one.get("image_id")) not in by_image]
        for annotation in annotations:
            by_image.get(_key(annotation.get("image_id")), []).append(annotation)
        # Images get removed by hand, and their annotations stay. But ids that do not fit would make background.
        if strays and 2 * sum(map(bool, by_image.values())) <= len(by_image):
            raise ValueError(f'it has annotations for image {strays[0].get("image_id")}, which is not in "images"')
    except ValueError as error:
        raise BadFile(path, f"is not valid COCO JSON: {error}") from error
    entries = [_entry(image, by_image[_key(image["id"])], names, from_label_studio) for image in images]

    # Roboflow adds a root category above the real ones, and some converters add a background.
    used = {_key(annotation.get("category_id")) for annotation in annotations}
    parents = {str(category.get("supercategory")) for category in categories}
    roots = {_key(c["id"]) for c in categories if c.get("supercategory") == "none" and c["name"] in parents}
    real = [key for key, name in names.items() if key in used or not (key in roots or is_background(name))]
    ids = {names[key]: int(key) for key in sorted(real, key=int)}
    notes = [f'{count(len(strays), "annotation")} ignored, for images that are not in "images"'] if strays else []
    return Document(entries, list(ids), ids, notes, from_label_studio)


def _without_mask(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop an annotation's mask as soon as it is parsed, since masks are most of a file.

    It gives a box where there is none.
    """
    if mask := fields.pop("segmentation", None):
        fields["has_mask"] = True
        if fields.get("bbox") in (None, [], [0, 0, 0, 0]):
            fields["bbox"] = None
            with suppress(TypeError, ValueError, KeyError, OverflowError):  # `_object` reports it
                fields["bbox"] = _bbox_of(mask)
    return fields


def _bbox_of(mask: Any) -> list[float] | None:
    """Find the [x, y, width, height] around a list of polygons, or around a run-length encoded mask."""
    if isinstance(mask, list):
        values = [number(value, "a polygon's value") for polygon in mask for value in polygon]
        box = around(values[::2], values[1::2])
        return box and [*box[:2], box[2] - box[0], box[3] - box[1]]
    height, width = mask["size"]
    if min(height, width) < 1:
        return None
    compressed = masks.frPyObjects(mask, height, width) if isinstance(mask["counts"], list) else mask
    return masks.toBbox(compressed).tolist()


def _key(id: object) -> str:
    """Turn an id into text, which is the same for 7, 7.0 and "7"."""
    return str(int(id) if isinstance(id, float) and id.is_integer() else id).strip()


def _category_names(categories: list[dict[str, Any]]) -> dict[str, str]:
    names: dict[str, str] = {}
    for position, category in enumerate(categories, 1):
        key, name = _key(category.get("id")), category.get("name")
        if not re.fullmatch(r"-?\d{1,18}", key) or not isinstance(name, str | int) or not str(name).strip():
            raise ValueError(f'category {position} needs a "name" and a whole number as its "id"')
        if names.setdefault(key, clean_name(str(name))) != clean_name(str(name)):
            raise ValueError(f"the categories {names[key]!r} and {name!r} both have the id {key}")
    return names


def _by_image(images: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    by_image: dict[str, list[dict[str, Any]]] = {}
    for position, image in enumerate(images, 1):
        if not isinstance(image.get("file_name"), str) or image.get("id") is None:
            raise ValueError(f'image {position} needs a "file_name" and an "id"')
        if (key := _key(image["id"])) in by_image:
            raise ValueError(f"two images have the id {key}")
        by_image[key] = []
    return by_image


def _entry(image: dict[str, Any], annotations: list[Any], names: dict[str, str], from_label_studio: bool) -> Entry:
    name, key, size = image["file_name"], _key(image["id"]), stated_size(image)
    # Label Studio scales polygons by the size that it states, which for a sideways photo is not the upright one.
    scaled = from_label_studio and size and min(size) > 0 and all("has_mask" in one for one in annotations)
    objects, error = [], None
    for position, annotation in enumerate(annotations, 1):
        try:
            objects.append(_object(annotation, names, size if size and scaled else [1, 1]))
        except ValueError as cause:
            error = f"annotation {annotation.get('id', position)} of {name}: {cause}"
    id = int(key) if re.fullmatch(r"\d{1,18}", key) else None
    return Entry(name, objects, size, id, error, in_fractions=bool(scaled))


def _object(annotation: dict[str, Any], names: dict[str, str], unit: list[float]) -> RawObject:
    if (name := names.get(_key(annotation.get("category_id")))) is None:
        raise ValueError(f'its category_id {annotation.get("category_id")} is not in "categories"')
    if not (bbox := annotation.get("bbox")):
        if "has_mask" in annotation:
            raise ValueError("it has no bbox, and its segmentation is neither polygons nor a run-length encoded mask")
        return RawObject(name, None)
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"bbox is {bbox!r:.60}, not [x, y, width, height]")
    x, y, width, height = (number(value, "a bbox value") / side for value, side in zip(bbox, unit * 2, strict=True))
    area = number(annotation.get("area") or 0, "area")
    attributes = annotation["attributes"] if isinstance(annotation.get("attributes"), dict) else {}  # CVAT's place
    box = [x, y, width, height] if annotation.get("bbox_mode") == 0 else [x, y, x + width, y + height]  # Detectron2's
    if attributes and "has_mask" not in annotation:  # a mask's box is around the turned shape already
        box = rotated(box, rotation_attribute(attributes.get("rotation")))
    difficult = is_true(annotation.get("difficult", attributes.get("difficult")))
    is_cvat_mask = bool(attributes) and "has_mask" in annotation  # to CVAT, iscrowd only means run-length encoded
    crowd = is_true(annotation.get("ignore")) or (is_true(annotation.get("iscrowd")) and not is_cvat_mask)
    return RawObject(name, box, difficult, crowd, area if area > 0 else None)
