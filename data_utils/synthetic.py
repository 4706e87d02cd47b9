"""The demo's data: overlapping shapes of several classes and sizes, on cluttered backgrounds."""

import colorsys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from data_utils.formats.writers import write_dataset
from data_utils.records import AnnotatedImage

CLASSES = ("disc", "square", "triangle")
MOST_COVERED = 0.3  # of a box, by another: more would hide the shape


def write_demo_data(folder: Path, train: int, val: int, size: int = 192, seed: int = 0) -> None:
    """Write a VOC data set of `train` and `val` images with sides around `size`. The same seed gives the same data."""
    random = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as scratch:
        images = [_scene(Path(scratch, f"{n:05d}.jpg"), n, size, random) for n in range(1, train + val + 1)]
        splits = {"train": images[:train], "val": images[train:]}
        write_dataset("voc", folder, CLASSES, {name: split for name, split in splits.items() if split})


def _scene(path: Path, id: int, size: int, random: np.random.Generator) -> AnnotatedImage:
    width, height = (round(size * side) for side in ((1, 1), (1.25, 1), (1, 1.25), (1.125, 1))[random.integers(4)])
    picture = _background(width, height, random)
    boxes = _place_boxes(width, height, random)
    # Classes take turns, so that even a few images hold them all.
    labels = random.permutation((id + np.arange(len(boxes))) % len(CLASSES) + 1)
    draw = ImageDraw.Draw(picture)
    for (x1, y1, x2, y2), label in zip(boxes.tolist(), labels, strict=True):
        fill = _colour(random, saturation=(0.7, 1), value=(0.8, 1))  # any colour: only the outline tells the class
        right, bottom, line = x2 - 1, y2 - 1, max(1, size // 96)
        if CLASSES[label - 1] == "disc":
            draw.ellipse((x1, y1, right, bottom), fill, "black", line)
        elif CLASSES[label - 1] == "square":
            draw.rectangle((x1, y1, right, bottom), fill, "black", line)
        else:
            draw.polygon([(x1, bottom), ((x1 + right) / 2, y1), (right, bottom)], fill, "black", line)
    picture.save(path, quality=92)
    areas, no = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1), np.zeros(len(boxes), bool)
    return AnnotatedImage(path, id, width, height, boxes, labels, areas, difficult=no, crowd=no)


def _background(width: int, height: int, random: np.random.Generator) -> Image.Image:
    """Draw soft blotches, then strokes and specks that are not objects, then grain."""
    blotches = random.integers(70, 190, (5, 5, 3), dtype=np.uint8)
    picture = Image.fromarray(blotches).resize((width, height), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(picture)
    for _ in range(14):
        points = random.uniform(0, (width, height), (2, 2)).ravel().tolist()
        draw.line(points, _colour(random, saturation=(0, 0.5), value=(0.3, 0.9)), int(random.integers(1, 4)))
    for _ in range(30):
        x, y = random.uniform(0, (width, height))
        draw.ellipse((x, y, x + width / 60, y + width / 60), _colour(random, saturation=(0, 0.8), value=(0.2, 1)))
    pixels = np.asarray(picture.filter(ImageFilter.GaussianBlur(0.6))) + random.normal(0, 5, (height, width, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _place_boxes(width: int, height: int, random: np.random.Generator) -> np.ndarray:
    """Place up to five [G, 4] boxes, the largest first, so that small shapes lie on top."""
    boxes: list[np.ndarray] = []
    for side in sorted(random.uniform(0.16, 0.45, random.integers(2, 6)) * min(width, height), reverse=True):
        sides = np.maximum(3, np.round(side * random.uniform(0.85, 1.15, 2)))
        for _ in range(20):
            corner = np.floor(random.uniform(0, np.array([width, height]) - sides))
            box = np.concatenate([corner, corner + sides])
            shared = [(np.minimum(box[2:], other[2:]) - np.maximum(box[:2], other[:2])).clip(0) for other in boxes]
            if sum(part.prod() for part in shared) <= MOST_COVERED * sides.prod():
                boxes.append(box)
                break
    return np.array(boxes)


def _colour(random: np.random.Generator, saturation: tuple[float, float], value: tuple[float, float]) -> tuple:
    rgb = colorsys.hsv_to_rgb(random.random(), random.uniform(*saturation), random.uniform(*value))
    return tuple(round(255 * part) for part in rgb)
