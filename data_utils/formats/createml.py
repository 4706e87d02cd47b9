"""CreateML: a JSON list of images, whose boxes are a centre and a size in pixels. labelImg writes a file per image."""

import re
from pathlib import Path
from typing import Any

from data_utils.discovery.listing import RawObject
from data_utils.discovery.tree import Tree
from data_utils.errors import BadFile
from data_utils.formats.fields import class_name, numbers, records
from data_utils.formats.multi_image import Document, Entry
from data_utils.formats.shapes import centred
from data_utils.io.files import MAX_DOCUMENT_BYTES, read_json

_LIST = re.compile(rb"[^[{]*\[\s*\{")
_SIGN = re.compile(rb'"coordinates"\s*:\s*\{|"image(filename)?"\s*:[^{}]*"annotations?"\s*:\s*\[\s*\]', re.IGNORECASE)


def find(tree: Tree, files: list[str]) -> list[str]:
    heads = ((path, tree.head(path)) for path in files)
    return [
        path for path, head in heads if path.endswith(".createml.json") or (_LIST.match(head) and _SIGN.search(head))
    ]


def parse(path: Path) -> Document:
    try:
        return Document([_entry(image) for image in records(read_json(path, MAX_DOCUMENT_BYTES), "images")])
    except ValueError as error:
        raise BadFile(path, f"is not valid CreateML JSON: {error}") from error


def _entry(image: dict[str, Any]) -> Entry:
    """Read one image, by Apple's keys (imagefilename, annotation) or Roboflow's and labelImg's."""
    fields = {key.lower(): value for key, value in image.items()}
    name = fields.get("image", fields.get("imagefilename"))
    if not isinstance(name, str):
        raise ValueError(f'{image!r:.60} has no "image"')
    try:
        annotations = records(fields.get("annotations", fields.get("annotation")), '"annotations"')
        boxes = [centred(*numbers(one.get("coordinates"), "x", "y", "width", "height")) for one in annotations]
        return Entry(
            name, [RawObject(class_name(one.get("label")), box) for one, box in zip(annotations, boxes, strict=True)]
        )
    except ValueError as error:
        return Entry(name, [], error=f"the entry of {name}: {error}")
