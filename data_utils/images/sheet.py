"""One picture of sample images with their boxes: the quickest way to see that labels sit on their objects."""

import random

from PIL import Image, ImageDraw

from data_utils.images.decoding import load_image
from data_utils.images.drawing import draw_objs
from data_utils.images.fonts import font_for, open_font
from data_utils.reader import Dataset
from data_utils.records import AnnotatedImage

COLUMNS, ROWS = 4, 4
CELL, CAPTION, GAP = 400, 22, 8


def sample_sheet(dataset: Dataset) -> Image.Image:
    samples = _choose(dataset, COLUMNS * ROWS)
    pictures = [_picture(image, dataset.classes) for _, image in samples]
    step_x, step_y = CELL + GAP, max(picture.height for picture in pictures) + CAPTION + GAP
    columns, rows = min(COLUMNS, len(samples)), -(-len(samples) // COLUMNS)
    sheet = Image.new("RGB", (columns * step_x + GAP, rows * step_y + GAP), "white")
    for n, ((split, image), picture) in enumerate(zip(samples, pictures, strict=True)):
        cell = Image.new("RGB", (CELL, step_y - GAP), "white")  # which also cuts a long caption short
        cell.paste(picture, (0, CAPTION))
        caption = " ".join(f"{split}: {image.path.name}".encode(errors="replace").decode().split())
        ImageDraw.Draw(cell).text((0, 2), caption, "black", open_font(font_for(caption), 14))
        sheet.paste(cell, (GAP + n % COLUMNS * step_x, GAP + n // COLUMNS * step_y))
    return sheet


def _choose(dataset: Dataset, most: int) -> list[tuple[str, AnnotatedImage]]:
    """Choose random images, the same each time; first those that show a split or a class not yet seen."""
    places = [(split, index) for split, images in dataset.splits.items() for index in range(len(images))]
    novel: dict[object, tuple[str, AnnotatedImage]] = {}
    others = novel.copy()
    seen: set[object] = set()
    for split, index in random.Random(0).sample(places, min(len(places), 2000)):
        image = dataset.splits[split][index]
        shows = {split, *image.labels.tolist()}
        (others if shows <= seen else novel).setdefault(image.path, (split, image))
        seen |= shows
    return list((novel | others).values())[:most]


def _picture(image: AnnotatedImage, classes: tuple[str, ...]) -> Image.Image:
    # Resized before drawing, so that the labels keep their size.
    scale = CELL / max(image.width, image.height)
    picture = load_image(image.path).resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    names = dict(enumerate(classes, 1))
    return draw_objs(picture, image.boxes * scale, image.labels, category_index=names, line_thickness=2, font_size=12)
