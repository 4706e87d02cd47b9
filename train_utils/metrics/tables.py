"""A whole split as two flat tables, so that scoring is arithmetic on columns.

Shapes, throughout this package: G labelled objects, D detections, K classes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from pycocotools import mask

from data_utils.records import AnnotatedImage, Detections

MATCH_IOU = 0.5
BLOCK = 256  # detections whose IoU is computed at once, which bounds the memory on crowded images


@dataclass(frozen=True)
class GroundTruth:
    """Holds every labelled object, image after image."""

    image: np.ndarray  # [G]: position in the list of images
    boxes: np.ndarray  # [G, 4]: x, y, width, height
    labels: np.ndarray  # [G]
    areas: np.ndarray  # [G]
    counted: np.ndarray  # [G] bool: neither difficult nor a crowd

    def per_class(self, num_classes: int, among: np.ndarray | bool = True) -> np.ndarray:
        """Count the objects of each class that are scored; label k is at k - 1."""
        return np.bincount(self.labels[self.counted & among] - 1, minlength=num_classes)


@dataclass(frozen=True)
class Predictions:
    """Holds every detection, image after image, best first within an image."""

    image: np.ndarray  # [D]: position in the list of images
    position: np.ndarray  # [D]: where it is in that image's `Detections`
    boxes: np.ndarray  # [D, 4]: x, y, width, height
    labels: np.ndarray  # [D]
    scores: np.ndarray  # [D]


def truth_table(images: Sequence[AnnotatedImage]) -> GroundTruth:
    return GroundTruth(
        image=np.repeat(np.arange(len(images)), [len(image.labels) for image in images]),
        boxes=to_xywh(np.concatenate([(image.boxes + image.overhang).reshape(-1, 4) for image in images])),
        labels=np.concatenate([image.labels for image in images]).astype(np.int64),
        areas=np.concatenate([image.areas for image in images]),
        counted=~np.concatenate([image.difficult | image.crowd for image in images]),
    )


def found_table(detections: Sequence[Detections], cap: int) -> Predictions:
    kept = [(one, _best_of_each_class(one, cap)) for one in detections]
    return Predictions(
        image=np.repeat(np.arange(len(kept)), [len(rows) for _, rows in kept]),
        position=np.concatenate([rows for _, rows in kept]),
        boxes=to_xywh(np.concatenate([one.boxes[rows].reshape(-1, 4) for one, rows in kept])),
        labels=np.concatenate([one.labels[rows] for one, rows in kept]).astype(np.int64),
        scores=np.concatenate([one.scores[rows] for one, rows in kept]).astype(np.float64),
    )


def _best_of_each_class(detections: Detections, cap: int) -> np.ndarray:
    """Cut a longer list from another tool as pycocotools does, which caps each class of an image and not the image."""
    order = np.argsort(-detections.scores, kind="stable")
    if len(order) <= cap:
        return order
    labels = detections.labels[order]
    keep = np.ones(len(order), dtype=bool)
    for label in np.unique(labels):
        keep[np.flatnonzero(labels == label)[cap:]] = False
    return order[keep]


def to_xywh(corners: np.ndarray) -> np.ndarray:
    """Convert corners to x, y, width and height.

    Rounding gives back a file's own numbers, or an IoU of exactly 0.5 would tip.
    """
    boxes = corners.astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return boxes.round(10)


def overlaps(
    truth: GroundTruth, found: Predictions, *, inclusive: bool = False, crowds: bool = False
) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Yield blocks of one image each: rows of `found`, its rows of `truth`, and their [detections, objects] IoU.

    `inclusive` counts pixels as the VOC devkit does: a box from 3 to 5 is 3 wide. With `crowds`, the overlap with
    an object that is not counted is COCO's: the share of the detection that lies inside it.
    """
    extra = np.array([0, 0, inclusive, inclusive])
    for image in np.intersect1d(truth.image, found.image):
        first, end = np.searchsorted(found.image, [image, image + 1])
        columns = slice(*np.searchsorted(truth.image, [image, image + 1]))
        is_crowd = (~truth.counted[columns] & crowds).tolist()
        for start in range(first, end, BLOCK):
            rows = slice(start, min(start + BLOCK, end))
            yield rows, columns, mask.iou(found.boxes[rows] + extra, truth.boxes[columns] + extra, is_crowd)


def first_claims(targets: np.ndarray, claimants: np.ndarray) -> np.ndarray:
    """Find the first of `claimants` (rows, best first) to point at each of `targets[claimants]`."""
    return claimants[np.unique(targets[claimants], return_index=True)[1]]
