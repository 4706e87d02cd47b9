"""The input size, fitted to the boxes of a data set."""

import numpy as np

from data_utils.image_set import ImageSet
from faster_rcnn.model_settings import ModelSettings

SMALL_SHARE = 0.1  # of the objects are "small", with all classes weighing the same, as they do in AP
WANTED_SIDE = 30  # pixels, for the largest of those at the model's input
SMALLEST, LARGEST = 320, 768  # for the image's shorter side
SAMPLE = 2000  # images are enough to tell


def fit_to_data(model: ModelSettings, images: ImageSet) -> ModelSettings:
    """Choose as few pixels as will show the small objects: every pixel saved is time for more steps."""
    full, sides, labels = model.min_size[-1], [], []
    for image in images[:: max(1, len(images) // SAMPLE)]:
        scale = min(full / min(image.width, image.height), model.max_size / max(image.width, image.height))
        counted = ~image.crowd & ~image.difficult
        sides += (np.sqrt((image.boxes[:, 2:] - image.boxes[:, :2]).prod(axis=1)) * scale)[counted].tolist()
        labels += image.labels[counted].tolist()
    if not sides:
        return model
    order = np.argsort(sides)
    share = (1 / np.bincount(labels)[labels])[order].cumsum() / len(set(labels))
    wanted = full * WANTED_SIDE / sides[order[share.searchsorted(SMALL_SHARE)]]
    native = np.median(images.sizes.min(axis=1))  # far above it, more pixels show nothing new
    return resized(model, _whole_cells(np.clip(wanted, min(SMALLEST, 2 * native), min(LARGEST, max(full, native)))))


def resized(model: ModelSettings, size: int) -> ModelSettings:
    """Return the settings with this shorter side in evaluation, and all other sizes in proportion."""
    full = model.min_size[-1]
    sizes = sorted({_whole_cells(each * size / full) for each in model.min_size})
    return model.changed(min_size=sizes, max_size=round(model.max_size * size / full))


def _whole_cells(pixels: float) -> int:
    return max(2, round(pixels / 32)) * 32
