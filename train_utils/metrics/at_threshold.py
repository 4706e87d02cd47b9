"""What a user sees with one score threshold: the confusion matrix, and the images where it goes worst."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from train_utils.metrics.coco import CocoMatches
from train_utils.metrics.error_kinds import Errors
from train_utils.metrics.tables import GroundTruth, Predictions, first_claims

_WORST_IMAGES = 6
_UNLABELLED_EXAMPLES = 12


class ImageMistakes(NamedTuple):
    image: int  # position in the list of images
    missed: np.ndarray  # positions among its labelled boxes
    false: np.ndarray  # positions among its detections
    right: np.ndarray  # the same


class DetectionRef(NamedTuple):
    image: int  # position in the list of images
    position: int  # among its detections


@dataclass(frozen=True)
class AtThreshold:
    threshold: float
    confusion: np.ndarray  # [K + 1, K + 1] counts: row = labelled as, column = detected as; 0 is the background
    worst_images: list[ImageMistakes]  # most mistakes first
    unlabelled: list[DetectionRef]  # the most confident detections where there is no label
    unlabelled_count: int


def at_threshold(
    threshold: float, truth: GroundTruth, found: Predictions, matches: CocoMatches, errors: Errors, num_classes: int
) -> AtThreshold:
    kept = matches.ranked[found.scores[matches.ranked] >= threshold]
    right, false = kept[matches.hit[kept]], kept[~matches.hit[kept]]
    unfound = np.setdiff1d(np.flatnonzero(truth.counted), matches.target[right])

    # Each object and each detection is counted once, so an object that was found cannot also be confused.
    confused = first_claims(errors.meant, false[errors.wrong_class[false] & np.isin(errors.meant[false], unfound)])
    confusion = np.zeros((num_classes + 1, num_classes + 1), dtype=np.int64)
    np.add.at(confusion, (found.labels[right], found.labels[right]), 1)
    np.add.at(confusion, (truth.labels[errors.meant[confused]], found.labels[confused]), 1)
    np.add.at(confusion, (0, found.labels[np.setdiff1d(false, confused)]), 1)
    np.add.at(confusion, (truth.labels[np.setdiff1d(unfound, errors.meant[confused])], 0), 1)

    unlabelled = false[errors.unlabelled[false]]
    examples = [DetectionRef(int(found.image[i]), int(found.position[i])) for i in unlabelled[:_UNLABELLED_EXAMPLES]]
    worst = _worst_images(truth, found, unfound, false, right)
    return AtThreshold(threshold, confusion, worst, examples, len(unlabelled))


def _worst_images(
    truth: GroundTruth, found: Predictions, unfound: np.ndarray, false: np.ndarray, right: np.ndarray
) -> list[ImageMistakes]:
    images, mistakes = np.unique(np.concatenate([truth.image[unfound], found.image[false]]), return_counts=True)
    return [
        ImageMistakes(
            int(image),
            missed=unfound[truth.image[unfound] == image] - np.searchsorted(truth.image, image),
            false=found.position[false[found.image[false] == image]],
            right=found.position[right[found.image[right] == image]],
        )
        for image in images[np.argsort(-mistakes, kind="stable")[:_WORST_IMAGES]]
    ]
