"""CSV: a row for each box. Columns are found by their names; without a header they are file, x1, y1, x2, y2, class."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from data_utils.discovery.listing import RawObject
from data_utils.discovery.paths import split_named, suffix_of
from data_utils.discovery.tree import Tree
from data_utils.errors import BadFile
from data_utils.formats.fields import class_name, is_true, stated_size
from data_utils.formats.multi_image import Document, Entry
from data_utils.images.decoding import IMAGE_SUFFIXES
from data_utils.io.files import MAX_DOCUMENT_BYTES, number, read_head, read_text

# A column's names in lower case and without punctuation, the surest first.
_COLUMNS = {
    "file": "filename filepath imagepath imagename imagefile image file path img imageid",
    "class": "class classname labelname label category categoryname name classid",
    "xmin": "xmin x1 left bboxx",
    "ymin": "ymin y1 top bboxy",
    "xmax": "xmax x2 right",
    "ymax": "ymax y2 bottom",
    "box width": "bboxwidth boxwidth bboxw boxw",
    "box height": "bboxheight boxheight bboxh boxh",
    "image width": "imagewidth imgwidth imagew imgw",
    "image height": "imageheight imgheight imageh imgh",
    "difficult": "difficult",
    "score": "score scores confidence conf prob probability",
    "split": "split subset set",
}
_SIDES = {"width": ("width", "w"), "height": ("height", "h")}  # of the image or of the box: the title does not say
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_HEADERLESS = ("file", *_CORNERS, "class")
_TITLE_ROWS = 20


class _Columns(NamedTuple):
    named: dict[str, int]  # by the keys of _COLUMNS
    sides: dict[str, list[int]]  # by the keys of _SIDES
    most: int | None  # cells that a row may have; None if the last one is free text, which may hold the separator


class _Layout(NamedTuple):
    separator: str
    first_row: int
    columns: _Columns
    has_header: bool = True


def find(tree: Tree, files: list[str]) -> list[str]:
    """Find the tables of labels. One with scores holds a model's predictions, and is left out."""
    layouts = ((path, _layout(tree.head(path))) for path in files)
    return [path for path, layout in layouts if layout and "score" not in layout.columns.named]


def parse(path: Path) -> Document:
    text = read_text(path, MAX_DOCUMENT_BYTES)
    if (layout := _layout(read_head(path))) is None:
        raise BadFile(
            path,
            "has neither the columns filename, class, xmin, ymin, xmax and ymax, nor rows of file,x1,y1,x2,y2,class",
        )
    entries: dict[tuple[str, str | None], Entry] = {}  # train/1.jpg and val/1.jpg may both be written as 1.jpg
    objects: dict[tuple[str, str | None], list[RawObject]] = defaultdict(list)
    # Where spreadsheets put ";" between columns, they may write 1.234 for 1234; not so in a table that has a 10.5.
    marks = ",." if layout.separator == ";" and not re.search(r";\d+\.(\d\d?|\d{4,})\b", text) else ","
    rows, columns = _rows(text, layout.separator), layout.columns
    try:
        for line, row in islice(enumerate(rows, 1), layout.first_row, None):
            if not any(row) or row[0].startswith("# ") or _header(row) == columns:  # joined tables repeat it
                continue
            cells = _cells(row, columns, marks)
            if not cells["file"]:
                raise BadFile(path, f"row {line} names no image")
            key = cells["file"].removeprefix("./"), split_named(cells.get("split", ""))
            size = stated_size(cells, "image width", "image height")
            entry = entries.setdefault(key, Entry(key[0], objects[key], size, split=key[1]))
            try:
                if len(row) <= max(columns.named["class"], columns.named["ymin"]):
                    raise ValueError(f"it has only {len(row)} columns")
                if columns.most and any(row[columns.most :]):
                    raise ValueError(
                        f"it has more than {columns.most} columns, as if a value held a {layout.separator!r}"
                    )
                if any(cells.get(name) for name in ("class", *_CORNERS)):  # a row of just a file name is background
                    objects[key].append(_object(cells, marks))
            except ValueError as error:
                entries[key] = entry._replace(error=f"row {line}: {error}")
    except csv.Error as error:
        raise BadFile(path, f"is not a valid table ({error})") from error
    boxes = [one for some in objects.values() for one in some if one.box]
    if not layout.has_header and all(one.name.isdecimal() and one.box and one.box[0] % 1 == 0 for one in boxes):
        names, firsts = {one.name for one in boxes}, {one.box[0] for one in boxes if one.box}
        if len(names) > 2 * len(firsts):
            raise BadFile(
                path, "seems to have its classes in the second column, not the last; add a header that says so"
            )
    return Document(list(entries.values()))


def _rows(text: str, separator: str) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    line = 1
    for row in reader:
        if reader.line_num > line and any(_holds_rows(cell, separator) for cell in row):
            raise csv.Error(f'a quote (") in line {line} is not closed, and takes in the rows below')
        line = reader.line_num + 1
        yield [cell.strip() for cell in row]


def _holds_rows(cell: str, separator: str) -> bool:
    """Tell whether a quoted cell has a line that is a row of the table, as when its quote is never closed."""
    return any(line.count(separator) >= len(_HEADERLESS) - 1 for line in cell.splitlines()[1:])


def _cells(row: Sequence[str], columns: _Columns, marks: str) -> dict[str, str]:
    """Name a row's cells. Of widths whose titles do not say whose they are, the box takes the least if it needs one."""

    def magnitude(cell: str) -> float:
        try:
            return _number(cell, "", marks)
        except ValueError:
            return 0  # it is reported if the box needs it

    def cell_at(index: int) -> str:
        return row[index] if index < len(row) else ""

    cells = {name: cell_at(index) for name, index in columns.named.items()}
    for side, indices in columns.sides.items():
        values = sorted(map(cell_at, indices), key=magnitude)
        if values and not _has_corners(cells) and f"box {side}" not in cells:
            cells[f"box {side}"] = values.pop(0)
        if values:
            cells.setdefault(f"image {side}", values[-1])
    return cells


def _has_corners(names: Collection[str]) -> bool:
    return "xmax" in names and "ymax" in names


def _layout(head: bytes) -> _Layout | None:
    # Only ASCII matters here, so that a table in another encoding is found, and then refused by name.
    text = head.replace(b"\0", b"").decode("ascii", "ignore")
    for separator in ",;\t|":
        with suppress(csv.Error):
            if layout := _layout_with(separator, text):
                return layout
    return None


def _layout_with(separator: str, text: str) -> _Layout | None:
    has_unknown_header = False
    rows = ((position, row) for position, row in enumerate(_rows(text, separator)) if any(row))
    for position, row in islice(rows, _TITLE_ROWS):
        if columns := _header(row):
            return _Layout(separator, position + 1, columns)
        words = sum(not re.fullmatch(r"[-+.,\deE]*", cell) for cell in row[1:5])  # one may be a slip, reported later
        fits = suffix_of(row[0]) in IMAGE_SUFFIXES and len(row) >= 6 and not any(row[6:]) and words <= 1
        if fits and not has_unknown_header:
            named = {name: index for index, name in enumerate(_HEADERLESS)}
            return _Layout(separator, position, _Columns(named, {}, len(named)), has_header=False)
        has_unknown_header |= sum(map(bool, row)) > 2
    return None


def _header(row: Sequence[str]) -> _Columns | None:
    titles = [re.sub(r"[\W_]", "", cell.lower()) for cell in row]
    places = {title: index for index, title in enumerate(titles)}
    if places.keys().isdisjoint(_COLUMNS["xmin"].split()):
        return None
    found = {name: [places[t] for t in spellings.split() if t in places] for name, spellings in _COLUMNS.items()}
    named = {name: indices[0] for name, indices in found.items() if indices}
    sides = {side: [i for i, title in enumerate(titles) if title in spellings] for side, spellings in _SIDES.items()}
    has_size = all(sides[side] or f"box {side}" in named for side in _SIDES)
    if not (named.keys() >= {"file", "class", "xmin", "ymin"} and (has_size or _has_corners(named))):
        return None
    last = len(titles) - 1
    ends_in_text = last not in (*named.values(), *sides["width"], *sides["height"])
    return _Columns(named, sides, None if ends_in_text else len(titles))


def _object(cells: dict[str, str], marks: str) -> RawObject:
    if _has_corners(cells):
        box = [_number(cells[name], name, marks) for name in _CORNERS]
    else:
        x, y, width, height = (
            _number(cells[name], name, marks) for name in ("xmin", "ymin", "box width", "box height")
        )
        box = [x, y, x + width, y + height]
    return RawObject(class_name(cells["class"], "the class"), box, is_true(cells.get("difficult")))


def _number(cell: str, what: str, marks: str) -> float:
    """Read a number, where 10,5 is ten and a half.

    With one of `marks` before three digits, it may as well be over a thousand.
    """
    if re.fullmatch(rf"-?[1-9]\d?[{marks}]\d{{3}}", cell):
        raise ValueError(f"{what} is {cell}, with a mark for decimals or thousands; save the table as plain CSV")
    return number(cell.replace(",", ".") if re.fullmatch(r"-?\d+,\d+", cell) else cell, what)
