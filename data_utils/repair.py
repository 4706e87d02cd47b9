"""Boxes as they were written -> boxes that a detector can be trained on."""

from collections import defaultdict
from collections.abc import Mapping

from data_utils.discovery.listing import ListedImage
from data_utils.image_set import Row
from data_utils.images.decoding import ImageFacts
from data_utils.orientation import turn_upright
from data_utils.problems import Kind

SMALLEST_SIDE = 0.01  # pixels; a thinner box has no width left in float32 once the image is resized
ROUNDING = 0.5  # pixels that a box may pass the edge by without a mention


def repair(
    sample: ListedImage, image: ImageFacts, labels: Mapping[str, int], as_stored: bool | None, keep_repeats: bool
) -> tuple[list[Row], dict[Kind, list[str]]]:
    """Return the sample's usable objects, in the pixels of the upright image, and what had to be done to which."""
    width, height = image.width, image.height
    done: dict[Kind, list[str]] = defaultdict(list)
    if as_stored is not False and sample.objects:
        done[Kind.TURNED if as_stored else Kind.TURN_UNKNOWN] = []
    stated = tuple(sample.size) if sample.size and min(sample.size) > 0 else (width, height)
    if stated != (width, height) and not sample.in_fractions and (image.orientation < 5 or stated != (height, width)):
        done[Kind.OTHER_SIZE].append(f"{stated[0]:g} x {stated[1]:g}, not {width} x {height}")
    if sample.resized_from:
        done[Kind.RESIZED].append(f"from {sample.resized_from[0]:g} x {sample.resized_from[1]:g}")

    rows: list[Row] = []
    seen = set()
    for name, box, difficult, crowd, area in sample.objects or ():
        if name not in labels:  # by --only
            continue
        if box is None:
            done[Kind.BOXLESS].append(name)
            continue
        x1, y1, x2, y2 = box
        if sample.in_fractions:
            x1, y1, x2, y2 = x1 * width, y1 * height, x2 * width, y2 * height
        faults = []
        if x1 > x2 or y1 > y2:
            faults.append(Kind.SWAPPED)
            x1, y1, x2, y2 = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
        if as_stored:
            x1, y1, x2, y2 = turn_upright((x1, y1, x2, y2), image)
        overhang: tuple[float, ...] = (0, 0, 0, 0)
        if (room := min(x1, y1, width - x2, height - y2)) < 0:
            if room < -ROUNDING:
                faults.append(Kind.CLIPPED)
            if sample.id is not None:
                overhang = (min(x1, 0), min(y1, 0), max(x2 - width, 0), max(y2 - height, 0))
            x1, y1, x2, y2 = max(0, x1), max(0, y1), min(width, x2), min(height, y2)
        x1, y1, x2, y2 = map(_rounded, (x1, y1, x2, y2))
        if min(x2 - x1, y2 - y1) < SMALLEST_SIDE:
            faults = [Kind.EMPTY]
        elif (key := (x1, y1, x2, y2, labels[name], crowd)) in seen and not keep_repeats:
            faults = [Kind.REPEATED]
        else:
            seen.add(key)
            size = area or _rounded((x2 - x1) * (y2 - y1))
            rows.append((x1, y1, x2, y2, labels[name], size, difficult, crowd, *overhang))
        for fault in faults:
            done[fault].append(f"{name} ({', '.join(f'{value:g}' for value in box)})")
    # A point or a line may be a part of an object that has a box. Where its class has none, it is the object.
    boxless = done.get(Kind.BOXLESS, ())
    has_lost_object = any(labels[name] and all(row[4] != labels[name] for row in rows) for name in set(boxless))
    if has_lost_object or (not rows and (boxless or Kind.EMPTY in done)):
        done[Kind.NO_BOX_LEFT] = []
    return rows, done


def misreading(sample: ListedImage, image: ImageFacts) -> str | None:
    """Tell what is wrong with boxes that should be in pixels, if they were clearly written in some other way."""
    if sample.in_fractions or not (boxes := sample.boxes):
        return None
    x1, y1, x2, y2 = boxes[0]
    if x2 < 2 and all(max(box) < 2 for box in boxes) and any(0 < value < 1 for box in boxes for value in box):
        return "are fractions from 0 to 1, and should be pixels"
    if x2 - x1 == image.width and y2 - y1 == image.height and max(x1, y1) > 1:
        return "have the width and height of the whole image, in place of their own"
    return None


def _rounded(value: float) -> float:
    """Round to a millionth, so that a box is the same number whichever format it came through."""
    return round(value, 6) if value % 1 else value  # round is slow, and most values are whole
