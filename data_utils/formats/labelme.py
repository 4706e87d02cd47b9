"""LabelMe and X-AnyLabeling: a JSON file for each image, with a list of shapes."""

import math
import re
from pathlib import Path
from typing import Any

from data_utils.discovery.listing import Listing, RawObject
from data_utils.discovery.pairing import Sidecar, read_sidecars
from data_utils.discovery.tree import Tree
from data_utils.errors import BadFile
from data_utils.formats.fields import class_name, is_true, records, stated_size
from data_utils.formats.shapes import Box, around_points, ellipse, joined
from data_utils.io.files import MAX_DOCUMENT_BYTES, read_json

_SIGN = re.compile(rb'"shapes"\s*:\s*\[|"imageData"\s*:')
_WITHOUT_EXTENT = ("point", "points", "line", "linestrip")
_WHOLE_OBJECTS = ("rectangle", "rotation", "oriented_rectangle")  # a group of these is several objects, not parts
_OUTLINES = (None, "", "polygon", "quadrilateral", "cuboid", "circle", "ellipse", "mask", *_WHOLE_OBJECTS)
_NO_CLASSES = ("_background_", "__background__")


def find(tree: Tree, files: list[str]) -> list[str]:
    """Find LabelMe's files. Once one is, so is every file that is named after an image, even a broken one."""
    if not any(_SIGN.search(tree.head(path)) for path in files):
        return []
    return [path for path in files if tree.has_image_named(path) or _SIGN.search(tree.head(path))]


def read(tree: Tree, sources: list[str]) -> Listing:
    return Listing(read_sidecars(parse, tree, sources))


def parse(path: Path) -> Sidecar:
    content = read_json(path, MAX_DOCUMENT_BYTES)  # it may hold a copy of its image
    parts: list[tuple[object, RawObject]] = []
    if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
        raise BadFile(path, 'is not a LabelMe annotation: it has no list of "shapes"')
    try:
        for shape in records(content["shapes"], '"shapes"'):
            group = None if shape.get("shape_type") in _WHOLE_OBJECTS else shape.get("group_id")
            name = class_name(shape.get("label"))
            # By LabelMe's convention, __ignore__ is a region that counts neither way, and _background_ a hole.
            box = None if name == "__ignore__" else _box(shape)
            parts.append((group, RawObject(name, box, is_true(shape.get("difficult")))))
    except ValueError as error:
        raise BadFile(path, f"shape {len(parts) + 1}: {error}") from error
    objects = joined(part for part in parts if part[1].name not in _NO_CLASSES)
    return Sidecar(str(content.get("imagePath") or ""), stated_size(content, "imageWidth", "imageHeight"), objects)


def _box(shape: dict[str, Any]) -> Box | None:
    """Find a shape's box. A turned rectangle's points are its turned corners, so `direction` is not applied again."""
    kind, box = shape.get("shape_type"), around_points(shape.get("points"))
    if box is None or kind in _WITHOUT_EXTENT:
        return None
    if kind not in _OUTLINES:
        raise ValueError(f"its shape_type {kind!r:.40} is not known")
    points = [(float(x), float(y)) for x, y in shape["points"]]
    if kind == "circle":  # its centre, then a point on its rim
        radius = math.dist(points[0], points[-1])
        return ellipse(*points[0], radius, radius)
    if kind == "ellipse" and len(points) == 4:  # the corners of its frame
        (x1, y1), (x2, y2), (x3, y3), _ = points
        angle = math.degrees(math.atan2(y2 - y1, x2 - x1))
        return ellipse((x1 + x3) / 2, (y1 + y3) / 2, math.dist(*points[:2]) / 2, math.dist(*points[1:3]) / 2, angle)
    return [*box[:2], box[2] + 1, box[3] + 1] if kind == "mask" else box  # a mask's corners are its outermost pixels
