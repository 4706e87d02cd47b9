"""Pascal VOC: an XML file for each image."""

import math
import re
from pathlib import Path
from typing import Any

from data_utils.classes import clean_name, is_background
from data_utils.discovery.listing import Listing, RawObject
from data_utils.discovery.pairing import Sidecar, read_sidecars
from data_utils.discovery.tree import Tree
from data_utils.errors import BadFile
from data_utils.formats.fields import class_name, is_true, read_xml, stated_size
from data_utils.formats.shapes import Box, around, centred, rotated, rotation_attribute
from data_utils.io.files import MAX_ANNOTATION_BYTES, MAX_CONFIG_BYTES, number, read_json, read_lines

_NO_OUTLINES = ("part", "attributes", "actions", "point", "keypoints", "line")
LABEL_MAP, DATUMARO_META = "labelmap.txt", "dataset_meta.json"


def find(tree: Tree, files: list[str]) -> list[str]:
    """Find VOC's annotation files, broken ones included, but not some program's settings."""
    return [path for path in files if tree.has_image_named(path) or re.search(rb"<annotation[\s>]", tree.head(path))]


def read(tree: Tree, sources: list[str]) -> Listing:
    return Listing(read_sidecars(parse, tree, sources), classes=_label_map(tree))


def parse(path: Path) -> Sidecar:
    root = read_xml(path, MAX_ANNOTATION_BYTES)
    if _tag(root) != "annotation":
        raise BadFile(path, f"is not a VOC annotation: it starts with <{_tag(root)}>, not <annotation>")
    objects = []
    for element in root:
        if _tag(element) == "object":
            try:
                objects.append(_object(element))
            except ValueError as error:
                raise BadFile(path, f"object {len(objects) + 1} (line {element.sourceline}): {error}") from error
    if not objects and any(_tag(element) in ("bndbox", "object") for element in root.iter()):
        raise BadFile(path, "has boxes, but not in <object> elements directly under <annotation>")
    fields = _children(root)
    size = stated_size({_tag(side): side.text for side in fields.get("size", ())})
    return Sidecar(_text(fields, "filename"), size, objects)


def _object(element: Any) -> RawObject:
    # Direct children only: a <part> has a name and a box of its own, and so may an <attribute>.
    fields = _children(element)
    name = class_name(_text(fields, "name"), "<name>")
    if len(fields) < len(element) and sum(_tag(child) == "bndbox" for child in element) > 1:
        raise ValueError("it has more than one <bndbox>")
    difficult, crowd = is_true(_text(fields, "difficult")), is_true(_text(fields, "iscrowd"))
    return RawObject(name, _box(fields), difficult and not crowd, crowd)


def _box(fields: dict[str, Any]) -> Box | None:
    if turned := _children(fields.get("robndbox", ())):  # roLabelImg
        x, y, width, height, angle = _numbers(turned, "cx", "cy", "w", "h", "angle")
        return rotated(centred(x, y, width, height), math.degrees(angle))
    if corners := _children(fields.get("bndbox", ())):
        attributes = {_text(one, "name"): _text(one, "value") for one in map(_children, fields.get("attributes", ()))}
        box = _numbers(corners, "xmin", "ymin", "xmax", "ymax")
        return rotated(box, rotation_attribute(attributes["rotation"])) if "rotation" in attributes else box
    if "polygon" not in fields:
        if unknown := [tag for tag in fields if tag not in _NO_OUTLINES and (len(fields[tag]) or tag == "xmin")]:
            raise ValueError(f"it has no <bndbox>, and its <{unknown[0]}> is not a known shape")
        return None
    # A polygon's values are <x1>, <y1>, <x2> ..., or <x> and <y> in each <pt>.
    values = [(_tag(one), one.text) for one in fields["polygon"].iter()]
    xs, ys = ([number(text, f"<{tag}>") for tag, text in values if re.fullmatch(rf"{a}\d*", tag)] for a in "xy")
    return around(xs, ys)


def _tag(element: Any) -> str:
    return str(element.tag.rpartition("}")[2].lower())  # without its namespace


def _children(element: Any) -> dict[str, Any]:
    return {_tag(child): child for child in element}


def _text(fields: dict[str, Any], tag: str) -> str:
    return (fields[tag].text or "").strip() if tag in fields else ""


def _numbers(fields: dict[str, Any], *tags: str) -> list[float]:
    return [number(_text(fields, tag), f"<{tag}>") for tag in tags]


def _label_map(tree: Tree) -> list[str]:
    """Read the classes from Datumaro's dataset_meta.json, or from CVAT's lines of name:colour:parts:actions."""
    if (path := tree.root / DATUMARO_META).is_file():
        meta = read_json(path, MAX_CONFIG_BYTES)
        if isinstance(meta, dict) and isinstance(meta.get("labels"), list):
            return [clean_name(str(name)) for name in meta["labels"]]
    if not (path := tree.root / LABEL_MAP).is_file():
        return []
    lines = [line for line in read_lines(path, MAX_CONFIG_BYTES) if line.count(":") >= 3 and not line.startswith("# ")]
    names = [clean_name(line.rsplit(":", 3)[0]) for line in lines]
    return names[1:] if names and is_background(names[0]) else names
