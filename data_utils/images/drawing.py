"""Boxes and their labels, drawn on a picture."""

import colorsys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from data_utils.images.decoding import to_rgb
from data_utils.images.tags import Colour, Label, draw_tags


def class_colour(label: int) -> Colour:
    """Choose a class's colour, the same in every picture. Steps of the golden ratio keep any number of hues apart."""
    hue = (label - 1) * 0.618034 % 1
    saturation, value = ((0.9, 1.0), (0.95, 0.7), (0.5, 1.0))[(label - 1) // 5 % 3]
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(hue, saturation, value))
    return red, green, blue


def draw_objs(
    image: Image.Image | np.ndarray,
    boxes: ArrayLike,
    classes: ArrayLike,
    scores: ArrayLike | None = None,
    category_index: Mapping[Any, str] | None = None,
    box_thresh: float = 0.1,
    line_thickness: int | None = None,
    font: Path | str | None = None,
    font_size: int | None = None,
    tags: bool = True,
) -> Image.Image:
    """Return a copy of `image` with bounding boxes drawn on it.

    Args:
        image: a PIL image, or an [H, W, 3] RGB array.
        boxes: [D, 4], as x1, y1, x2, y2 in pixels.
        classes: [D] labels.
        scores: [D] confidences. Without them, all boxes are drawn, with their names alone.
        category_index: maps a label, as 1 or "1", to its name.
        box_thresh: the lowest score that is drawn.
        line_thickness, font_size: in pixels; by default they grow with the image.
        font: a font's file or name. One that is not installed gives way to the default.
        tags: whether to write the names. Tags that would hide objects shrink, or give way to a legend.
    """
    picture = to_rgb(image if isinstance(image, Image.Image) else Image.fromarray(np.asarray(image)))
    return draw_onto(picture, boxes, classes, scores, category_index, box_thresh, line_thickness, font, font_size, tags)


def draw_onto(
    picture: Image.Image,
    boxes: ArrayLike,
    classes: ArrayLike,
    scores: ArrayLike | None,
    category_index: Mapping[Any, str] | None,
    box_thresh: float,
    line_thickness: int | None = None,
    font: Path | str | None = None,
    font_size: int | None = None,
    tags: bool = True,
) -> Image.Image:
    """Draw as `draw_objs` does, on the RGB `picture` itself."""
    corners = np.array(_plain(boxes), dtype=float).reshape(-1, 4)
    labels = [int(label) for label in _plain(classes)]
    confidences = None if scores is None else _plain(scores)
    shown = [i for i in range(len(corners)) if np.isfinite(corners[i]).all()]
    if confidences is not None:
        shown = sorted((i for i in shown if confidences[i] >= box_thresh), key=confidences.__getitem__)

    corners = np.sort(corners.reshape(-1, 2, 2), axis=1).clip(0, np.array(picture.size) - 1).reshape(-1, 4)
    scale, draw = (picture.width * picture.height) ** 0.5, ImageDraw.Draw(picture)
    for i in shown:
        thinner_side = (corners[i, 2:] - corners[i, :2]).min()
        thickness = line_thickness or max(1, round(min(scale / 280, thinner_side / 12)))
        draw.rectangle(corners[i].tolist(), outline=class_colour(labels[i]), width=thickness)

    # Tags come after all boxes, so that no line crosses one, and the surest gets the first choice of place.
    names = {str(label): name for label, name in (category_index or {}).items()}

    def label_of(i: int) -> Label:
        name = " ".join(str(names.get(str(labels[i]), labels[i])).split())
        return Label(corners[i], name, None if confidences is None else confidences[i], class_colour(labels[i]))

    if tags and shown:
        draw_tags(picture, [label_of(i) for i in reversed(shown)], font, font_size)
    return picture


def _plain(values: Any) -> list[Any]:
    """Make a list from an array, a tensor or a sequence, without importing torch."""
    return values.tolist() if hasattr(values, "tolist") else list(values)
