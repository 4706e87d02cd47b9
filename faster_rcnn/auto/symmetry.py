"""Finding images that look the same when flipped or rotated, as cells do. For them, those changes are free data.

A change is taken only if it hardly moves the mean features of any class: neither against the spread of that class, as
it would for a dog, nor against the distance to the next class, as it would for a 6 beside a 9.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.functional import normalize, pil_to_tensor

from backbone.layers import body_of
from data_utils.errors import BadFile
from data_utils.image_set import ImageSet
from data_utils.images.decoding import load_annotated
from train_utils.evaluation import evaluating
from train_utils.recipe import Augmentation

FEWEST, MOST_PER_IMAGE = 16, 3  # objects of a class
# A first, small sample only rules out what is far off, since its noise is as large as the limits below.
FIRST_IMAGES, FIRST_OBJECTS = 64, 48  # the objects are of each class
FAR_OFF = 3  # times the limit
IMAGES, OBJECTS = 256, 600  # of the sample that decides; the objects are of all classes together
SIDE, CONTEXT = 96, 1.5  # a crop's pixels, and its side against the object's longer one
# Blood cells have a `largest_shift` of 0.005 when flipped and 0.025 when turned; everyday objects 0.03 to 0.5 for both.
FLIP_SHIFT, TURN_SHIFT = 0.015, 0.04
GAP_FACTOR = 5  # with those limits, a mean may move a fifth of the squared distance to the next class at most
WIDEST = 1.4  # aspect ratio; a batch of wider images, some of them turned, would be mostly padding

Crops = defaultdict[int, list[Tensor]]  # by label


@torch.no_grad()
def free_augmentations(model: Any, images: ImageSet) -> tuple[Augmentation, ...]:
    """Choose the flips and turns that suit the images, by the coarsest features of `model`'s pretrained backbone."""
    first = _crops(images, FIRST_IMAGES, FIRST_OBJECTS)
    if min((len(first[label]) for label in np.unique(images.labels).tolist()), default=0) < FEWEST:
        return ()

    def features(crops: Crops, change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        by_class = []
        for own in crops.values():
            x = normalize(torch.stack(own) / 255, model.transform.image_mean, model.transform.image_std)
            with evaluating(model):
                maps = [_coarsest(body_of(model)(part)) for part in change(x).split(FIRST_OBJECTS)]
            by_class.append(torch.cat(maps).mean(dim=(2, 3)))
        return by_class

    def flipped(x: Tensor) -> Tensor:
        return x.flip(2)

    if not largest_shift(features(first, torch.clone), features(first, flipped)) <= FAR_OFF * FLIP_SHIFT:
        return ()
    crops = _crops(images, IMAGES, max(FIRST_OBJECTS, OBJECTS // len(first)))
    upright = features(crops, torch.clone)
    if not largest_shift(upright, features(crops, flipped)) <= FLIP_SHIFT:
        return ()
    is_squarish = np.median(images.sizes.max(axis=1) / images.sizes.min(axis=1)) <= WIDEST
    if is_squarish and largest_shift(upright, features(crops, lambda x: x.rot90(1, (2, 3)))) <= TURN_SHIFT:
        return ("vflip", "rot90")
    return ("vflip",)


def largest_shift(before: list[Tensor], after: list[Tensor]) -> float:
    """Measure how far a class's mean of [objects, C] features moves, squared, over the lesser of the two scales.

    The sampling noise of each mean is subtracted. Classes that the features cannot tell apart give infinity.
    """

    def noise(x: Tensor) -> Tensor:
        return x.var(dim=0).sum() / len(x)

    ratios = []
    for own, changed in zip(before, after, strict=True):
        others = [other for other in before if other is not own]
        gaps = [(own.mean(0) - other.mean(0)).square().sum() - noise(own) - noise(other) for other in others]
        scale = min([own.var(dim=0).sum(), *(GAP_FACTOR * gap for gap in gaps)])
        shift = (changed - own).mean(0).square().sum() - noise(changed - own)
        ratios.append(float(shift / scale) if scale > 0 else np.inf)
    return max(ratios)


def _coarsest(maps: Any) -> Tensor:
    if isinstance(maps, Tensor):
        return maps
    return [*maps.values()][-1] if isinstance(maps, dict) else maps[-1]


def _crops(images: ImageSet, most_images: int, most_objects: int) -> Crops:
    """Crop [3, SIDE, SIDE] squares around some objects of each label."""
    crops = defaultdict[int, list[Tensor]](list)
    for index in np.random.default_rng(0).permutation(len(images))[:most_images].tolist():
        with suppress(BadFile):  # the loader will report it
            record = images[index]
            picture = load_annotated(record)
            for label in np.unique(record.labels).tolist():
                room = min(MOST_PER_IMAGE, most_objects - len(crops[label]))
                for box in record.boxes[record.labels == label][:room]:
                    centre, half = (box[:2] + box[2:]) / 2, max(1, CONTEXT * (box[2:] - box[:2]).max() / 2)
                    (left, top), (right, bottom) = centre - half, centre + half
                    crops[label].append(pil_to_tensor(picture.crop((left, top, right, bottom)).resize((SIDE, SIDE))))
    return crops
