"""The formats that are read. To add one, write a module like `createml.py`, and give it a row here."""

from collections.abc import Callable
from typing import NamedTuple

from data_utils.discovery.listing import Listing
from data_utils.discovery.tree import Tree
from data_utils.formats import coco, createml, csv_table, cvat, label_studio, labelme, voc, yolo
from data_utils.formats.class_numbers import Hints
from data_utils.formats.multi_image import read_documents


class Format(NamedTuple):
    name: str
    files: str  # in words
    suffixes: tuple[str, ...]
    per_image: bool  # a file for each image, and not one for many
    find: Callable[[Tree, list[str]], list[str]]  # which of these files are of this format
    read: Callable[[Tree, list[str], Hints], Listing]

    @staticmethod
    def of_documents(name: str, files: str, suffixes: tuple[str, ...], find: Callable, parse: Callable) -> "Format":
        return Format(name, files, suffixes, False, find, lambda tree, sources, _: read_documents(parse, tree, sources))


def _read_coco(tree: Tree, sources: list[str], hints: Hints) -> Listing:
    return read_documents(coco.parse, tree, coco.of_one_edition(sources, hints.years))


VOC = Format("VOC", "VOC XML", (".xml",), True, voc.find, lambda tree, sources, _: voc.read(tree, sources))
YOLO = Format("YOLO", "YOLO text", (".txt",), True, yolo.find, yolo.read)
# Of formats that label equally many images, the first is read. Later ones are easier to tell, and claim files first.
FORMATS = (
    VOC,
    Format("COCO", "COCO JSON", (".json",), False, coco.find, _read_coco),
    YOLO,
    Format.of_documents("CVAT", "CVAT XML", (".xml",), cvat.find, cvat.parse),
    Format(
        "LabelMe", "LabelMe and X-AnyLabeling JSON", (".json",), True, labelme.find, lambda t, s, _: labelme.read(t, s)
    ),
    Format.of_documents("CreateML", "CreateML JSON", (".json",), createml.find, createml.parse),
    Format.of_documents("Label Studio", "Label Studio JSON", (".json",), label_studio.find, label_studio.parse),
    Format.of_documents(
        "CSV", "CSV (filename, class, xmin, ymin, xmax, ymax)", (".csv", ".tsv"), csv_table.find, csv_table.parse
    ),
)
SUFFIXES = frozenset(suffix for format in FORMATS for suffix in format.suffixes)
WHAT_IS_READ = f"The formats that are read: {'; '.join(format.files for format in FORMATS)}."


def claim(tree: Tree, files: list[str]) -> dict[Format, list[str]]:
    """Find the files of each format that has any, in the order of the table."""
    claimed: dict[Format, list[str]] = {}
    for format in reversed(FORMATS):
        if own := format.find(tree, [path for path in files if path.lower().endswith(format.suffixes)]):
            claimed[format], taken = own, set(own)
            files = [path for path in files if path not in taken]
    return dict(reversed(claimed.items()))
