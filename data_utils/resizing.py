"""Annotations that state another size than their image has: was the image resized, or is the stated size wrong?

The boxes tell, if they fit only one of the two sizes. Those that fit both follow the rest of their data set.
"""

from collections.abc import Mapping, Sequence

from data_utils.discovery.listing import ListedImage, RawObject
from data_utils.images.decoding import ImageFacts

SLACK = 1.01  # sizes, and a box and its image's edge, may differ by this factor and a pixel
MANY = 10  # so many files do not all fit into the smaller of two sizes by chance

Size = Sequence[float]


def states_other_size(sample: ListedImage, image: ImageFacts) -> bool:
    stated = sample.size
    if not stated or sample.in_fractions or min(stated) <= 0 or tuple(stated) == (image.width, image.height):
        return False
    actual = _actual_size(stated, image)
    return bool(sample.boxes) and not (_fits(stated, actual) and _fits(actual, stated))


def follow_resizing(photos: Mapping[ListedImage, ImageFacts]) -> None:
    """Scale the boxes of those samples whose images were resized, or give them an error where that is in doubt."""
    sizes = {sample: (sample.size or (), _actual_size(sample.size or (), image)) for sample, image in photos.items()}
    signs = {sample: _fits_only_stated(sample, *sizes[sample]) for sample in photos}
    resized_files, other_files = (list(signs.values()).count(sign) for sign in (True, False))
    most_are_resized = resized_files > max(other_files, len(signs) / 10)  # one box past the edge proves nothing
    for sample, (stated, actual) in sizes.items():
        keeps_shape = abs(stated[0] * actual[1] / (stated[1] * actual[0]) - 1) <= 2 / min(*stated, *actual)
        if signs[sample] is False:
            continue
        both = f"{stated[0]:g} x {stated[1]:g}, and {sample.image} is {actual[0]} x {actual[1]}"
        if not keeps_shape:
            if most_are_resized:
                sample.error = (
                    f"was labelled at {both}, so it has been stretched, cropped or turned since. "
                    "Put the original back, or move the boxes likewise"
                )
        elif signs[sample] or most_are_resized:
            _scale(sample, stated, actual)
        elif not other_files and len(signs) < MANY:
            sample.error = (
                f"states a size of {both}, and its boxes fit both. If the image was resized, scale the boxes "
                "likewise; and correct the stated size"
            )
        elif not other_files and stated[0] < actual[0]:
            _scale(sample, stated, actual)


def _actual_size(stated: Size, image: ImageFacts) -> tuple[int, int]:
    """Give the image's size, on its side if EXIF turns it and the annotation states it that way."""
    is_on_its_side = image.orientation >= 5 and (stated[0] > stated[1]) != (image.width > image.height)
    return (image.height, image.width) if is_on_its_side else (image.width, image.height)


def _fits(extent: Size, size: Size) -> bool:
    return all(length <= side * SLACK + 1 for length, side in zip(extent, size, strict=True))


def _fits_only_stated(sample: ListedImage, stated: Size, actual: Size) -> bool | None:
    """Return True if the boxes fit the stated size better, False if the actual one, and None if they fit both."""
    extent = [max(value for box in sample.boxes for value in box[axis::2]) for axis in (0, 1)]
    if _fits(extent, actual):
        return None if _fits(extent, stated) else False
    return _fits(extent, stated) or stated[0] > actual[0]


def _scale(sample: ListedImage, stated: Size, actual: Size) -> None:
    across, down = actual[0] / stated[0], actual[1] / stated[1]
    objects = []
    for name, box, difficult, crowd, area in sample.objects or ():
        scaled = box and [value * factor for value, factor in zip(box, (across, down) * 2, strict=True)]
        objects.append(RawObject(name, scaled, difficult, crowd, area and area * across * down))
    sample.objects, sample.size, sample.resized_from = objects, actual, stated
