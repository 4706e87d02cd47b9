"""CVAT's own XML: one file for a task or a project, with an <image> for each image or a <track> for each object."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data_utils.discovery.listing import RawObject
from data_utils.discovery.paths import split_named
from data_utils.discovery.tree import Tree
from data_utils.errors import BadFile
from data_utils.formats.fields import class_name, is_true, numbers, read_xml, stated_size
from data_utils.formats.multi_image import Document, Entry
from data_utils.formats.shapes import Box, around, around_points, ellipse, joined, rotated
from data_utils.io.files import MAX_DOCUMENT_BYTES, number

_SIGN = re.compile(rb"<annotations[\s>].*<(meta[\s>]|(image|track)\s)", re.DOTALL)


def find(tree: Tree, files: list[str]) -> list[str]:
    """Find CVAT's files. Where many files are named after images, they are VOC's, and are not opened."""
    return [
        path
        for path in files
        if (len(files) < 100 or not tree.has_image_named(path)) and _SIGN.search(tree.head(path, 4096))
    ]


def parse(path: Path) -> Document:
    root = read_xml(path, MAX_DOCUMENT_BYTES)
    # A skeleton's joints are labels too, but have a parent.
    labels = [label for label in root.iterfind("meta/*/labels/label") if not label.findtext("parent")]
    drawn = [label for label in labels if label.findtext("type") not in ("tag", "points", "polyline", "skeleton")]
    entries, frames = [], defaultdict(list)
    try:
        classes = [class_name(label.findtext("name"), "a label's name") for label in drawn]
        for image in root.iterfind("image"):
            if not (name := image.get("name")):
                raise ValueError(f"the <image> in line {image.sourceline} has no name")
            shapes = [(shape, shape) for shape in image if shape.tag not in ("tag", "attribute")]
            entries.append(_entry(name, image.get("subset"), stated_size(image), shapes))
        for track in root.iterfind("track"):  # CVAT writes out every interpolated frame
            for shape in track:
                if not is_true(shape.get("outside")) and shape.tag != "attribute":
                    frame = int(number(shape.get("frame"), f"the frame in line {shape.sourceline}"))
                    frames[track.get("subset") or "", frame].append((track, shape))
    except ValueError as error:
        raise BadFile(path, f"is not valid CVAT XML: {error}") from error
    size = stated_size({side.tag: side.text for side in root.iterfind("meta//original_size/*")})
    entries += [
        _entry(f"frame_{frame:06d}", subset, size, shapes) for (subset, frame), shapes in sorted(frames.items())
    ]
    return Document(entries, classes)


def _entry(name: str, subset: str | None, size: list[float] | None, shapes: Sequence[tuple[Any, Any]]) -> Entry:
    """Read one image. Each of `shapes` is the element that has the label, and the one that has the outline."""
    split = (split_named(subset) or subset) if subset and subset != "default" else None
    name = f"{subset}/{name}" if subset else name
    parts = []
    for owner, shape in shapes:
        try:
            group = owner.get("group_id") if shape.tag in ("polygon", "mask") else None
            difficult = is_true(shape.findtext("attribute[@name='difficult']"))
            part = RawObject(class_name(owner.get("label")), _box(shape), difficult)
            parts.append((None if group == "0" else group, part))
        except ValueError as error:
            return Entry(name, [], error=f"line {shape.sourceline}, the <{shape.tag}> of {name}: {error}", split=split)
    return Entry(name, joined(parts), size, split=split)


def _box(shape: Any) -> Box | None:
    degrees = number(shape.get("rotation") or 0, "rotation")
    match shape.tag:
        case "box":
            return rotated(numbers(shape, "xtl", "ytl", "xbr", "ybr"), degrees)
        case "ellipse":
            x, y, radius_x, radius_y = numbers(shape, "cx", "cy", "rx", "ry")
            return ellipse(x, y, radius_x, radius_y, degrees)
        case "polygon":
            return around_points([point.split(",") for point in shape.get("points", "").split(";")])
        case "mask":
            left, top, width, height = numbers(shape, "left", "top", "width", "height")
            return [left, top, left + width, top + height]
        case "cuboid":
            corners = [corner + face for corner in ("tl", "bl", "tr", "br") for face in "12"]
            return around(*(numbers(shape, *(axis + corner for corner in corners)) for axis in "xy"))
        case "points" | "polyline" | "skeleton":
            return None
    raise ValueError("this kind of shape is not known")
