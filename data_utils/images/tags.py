"""Name tags beside boxes, placed and sized so that the objects stay visible."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from data_utils.images.fonts import font_for, open_font

Colour = tuple[int, int, int]
Place = tuple[int, int]  # x, y

SMALLEST_FONT = 10
SHRINKING = (1, 0.7, 0.5, 0.35)  # of the usual size, tried in turn
MOST_HIDDEN = 0.25  # what one tag may cover, in whole objects
TAG_WEIGHT = 4  # another tag counts for more, since a hidden letter spoils it
CELLS = 200  # along the picture, in the map of what a tag would cover


class Label(NamedTuple):
    box: np.ndarray
    name: str
    score: float | None
    colour: Colour


class _Cover:
    """What hiding each part of the picture costs: the weights of objects and tags, spread over their areas."""

    def __init__(self, size: tuple[int, int]) -> None:
        self.grain = max(1, round((size[0] * size[1]) ** 0.5 / CELLS))
        self.costs = np.zeros((size[1] // self.grain + 1, size[0] // self.grain + 1), np.float32)

    def _cells(self, place: Place, size: Sequence[int]) -> np.ndarray:
        (x, y), grain = place, self.grain
        return self.costs[y // grain : (y + size[1]) // grain, x // grain : (x + size[0]) // grain]

    def add(self, place: Place, size: Sequence[int], weight: float = 1) -> None:
        cells = self._cells(place, [max(side, self.grain) for side in size])
        cells += weight / max(1, cells.size)

    def cost(self, place: Place, size: Sequence[int]) -> float:
        return float(self._cells(place, size).sum())


def draw_tags(picture: Image.Image, labels: Sequence[Label], font: Path | str | None, size: int | None) -> None:
    """Draw tags for `labels`, which are surest first.

    With a `size`, every one gets a tag of that size, whatever it hides.
    """
    cover, usual = _Cover(picture.size), max(SMALLEST_FONT, round((picture.width * picture.height) ** 0.5 / 40))
    for left, top, right, bottom in (label.box.astype(int).tolist() for label in labels):
        cover.add((left, top), (right - left, bottom - top))
    sizes = [size] if size else list(dict.fromkeys(max(SMALLEST_FONT, round(usual * part)) for part in SHRINKING))
    placed = []
    for label in labels:
        score = "" if label.score is None else f" {label.score:.0%}"
        for each in sizes:
            tag = _tag(label.name, score, label.colour, font, each, picture.width)
            cost, place = _best_place(tag, label.box, picture, cover)
            is_in_proportion = each == sizes[-1] or tag.width <= 1.5 * (label.box[2] - label.box[0])
            if size or len(labels) == 1 or (cost <= MOST_HIDDEN and is_in_proportion):
                cover.add(place, tag.size, TAG_WEIGHT)
                placed.append((tag, place))
                break
    for tag, place in reversed(placed):
        picture.paste(tag, place)
    if len(placed) < len(labels):
        counts = Counter((label.name, label.colour) for label in labels).most_common()
        size = max(SMALLEST_FONT, min(round(0.7 * usual), picture.height // (3 * len(counts))))
        _draw_legend(
            picture, [_tag(name, f": {n}", hue, font, size, picture.width) for (name, hue), n in counts], cover
        )


def _best_place(tag: Image.Image, box: np.ndarray, picture: Image.Image, cover: _Cover) -> tuple[float, Place]:
    """Place a tag above its box, unless a place inside or below it hides clearly less; never past an edge."""
    left, top, _, bottom = box.astype(int).tolist()
    x = max(0, min(left, picture.width - tag.width))
    tops = [max(0, min(y, picture.height - tag.height)) for y in (top - tag.height, top, bottom - tag.height, bottom)]
    costs = [cover.cost((x, y), tag.size) for y in tops]
    best = min(range(len(tops)), key=lambda index: costs[index] + 0.1 * bool(index))
    return costs[best], (x, tops[best])


def _draw_legend(picture: Image.Image, rows: Sequence[Image.Image], cover: _Cover) -> None:
    """Draw the legend in the corner where it hides least."""
    size = max(row.width for row in rows), sum(row.height for row in rows)
    corners = [(x, y) for y in (0, max(0, picture.height - size[1])) for x in (0, max(0, picture.width - size[0]))]
    x, y = min(corners, key=lambda corner: cover.cost(corner, size))
    for row in rows:
        picture.paste(row, (x and picture.width - row.width, y))
        y += row.height


@lru_cache(maxsize=1024)
def _tag(name: str, rest: str, colour: Colour, font: Path | str | None, size: int, most_width: int) -> Image.Image:
    """Render a tag, in a font that can write `name`, and smaller where it would be wider than the picture."""
    face = (open_font(font, size) if font else None) or open_font(font_for(name), size)
    assert face is not None
    if (length := face.getlength(text := name + rest)) > 0.95 * most_width and size > SMALLEST_FONT:
        return _tag(name, rest, colour, font, max(SMALLEST_FONT, int(size * 0.9 * most_width / length)), most_width)
    _, top, _, bottom = face.getbbox(text + "Ag")  # a tall and a deep letter give all tags one height
    margin = max(1, round((bottom - top) / 6))
    tag = Image.new("RGB", (round(length) + 2 * margin, round(bottom - top) + 2 * margin), colour)
    is_light = np.dot(colour, (0.299, 0.587, 0.114)) > 130
    ImageDraw.Draw(tag).text((margin, margin - top), text, fill="black" if is_light else "white", font=face)
    return tag
