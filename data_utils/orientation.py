"""Whether photos with an EXIF orientation were labelled upright, or on their pixels as stored.

Tools differ, and none says which it did. A photo that lies on its side may show it, by the size that its annotation
states or by boxes that fit only one way. One that is upside down, mirrored or square never does, and follows the rest.
"""

from collections.abc import Mapping, Sequence

from data_utils.discovery.listing import ListedImage
from data_utils.images.decoding import ImageFacts

OVERHANG = 1.05  # a box that reaches no further than this past a side still fits it


def labelled_as_stored(photos: Mapping[ListedImage, ImageFacts]) -> dict[ListedImage, bool | None]:
    """Decide for all turned photos of one tool whether they were labelled as stored.

    The answer is None where nothing tells.
    """
    signs = {sample: _signs(sample, image) for sample, image in photos.items()}
    # Some tools state the stored size, and yet draw upright. Their boxes give them away; a single slip does not.
    by_boxes = [boxes for size, boxes in signs.values() if size]
    sizes_mislead = by_boxes.count(False) > max(by_boxes.count(True), len(by_boxes) / 10)
    own = {s: boxes if size is None or (size and sizes_mislead) else size for s, (size, boxes) in signs.items()}
    votes = [vote for vote in own.values() if vote is not None]
    majority = 2 * sum(votes) > len(votes) if votes else None
    return {sample: majority if vote is None else vote for sample, vote in own.items()}


def _signs(sample: ListedImage, image: ImageFacts) -> tuple[bool | None, bool | None]:
    """Tell whether the stated size, and the boxes, fit only the stored pixels (True) or only the upright ones."""
    upright, stored = (image.width, image.height), (image.height, image.width)
    if image.orientation < 5 or upright == stored:
        return None, None
    boxes = sample.boxes
    right, bottom = (max((value for box in boxes for value in box[axis::2]), default=0) for axis in (0, 1))
    fits_upright, fits_stored = (right <= w * OVERHANG and bottom <= h * OVERHANG for w, h in (upright, stored))
    by_size = {stored: True, upright: False}.get(tuple(sample.size or ()))  # type: ignore[arg-type]
    return by_size, None if fits_upright == fits_stored else fits_stored


def turn_upright(box: Sequence[float], image: ImageFacts) -> tuple[float, float, float, float]:
    """Move a box on the stored pixels as they are moved. Each orientation is up to a transposition and two flips."""
    x1, y1, x2, y2 = (box[1], box[0], box[3], box[2]) if image.orientation >= 5 else box
    if image.orientation in (2, 3, 6, 7):
        x1, x2 = image.width - x2, image.width - x1
    if image.orientation in (3, 4, 7, 8):
        y1, y2 = image.height - y2, image.height - y1
    return x1, y1, x2, y2
