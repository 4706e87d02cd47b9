"""Better boxes at no cost in training: box refinement, box voting, and an NMS threshold fitted to the data."""

import numpy as np
import torch

from data_utils.image_set import ImageSet
from network_files.boxes import pairwise_iou

VOTING_IOU = 0.6
NMS_THRESHOLDS = (0.4, 0.45)  # a poor box beside a good one is the commonest error, and a lower one drops more
LOST_SHARE = 0.02  # of the labelled objects may overlap another of their class by more than the threshold
SAMPLE, MOST_OBJECTS = 1000, 2000  # images, and objects of one, are enough to tell


def postprocessing_for(images: ImageSet | None) -> dict[str, float]:
    """Choose fields of `ModelSettings`. The NMS threshold is among them only if the training `images` allow one."""
    chosen = {"box_refinements": 1, "box_voting_thresh": VOTING_IOU}
    overlaps = np.zeros(0) if images is None else _overlaps(images)
    for threshold in NMS_THRESHOLDS:
        # Of two boxes that overlap, only one is lost.
        if len(overlaps) and (overlaps > threshold).mean() / 2 <= LOST_SHARE:
            return chosen | {"box_nms_thresh": threshold}
    return chosen


def _overlaps(images: ImageSet) -> np.ndarray:
    """Compute each object's highest IoU with another of its class."""
    highest = [torch.zeros(0)]
    for image in images[:: max(1, len(images) // SAMPLE)]:
        boxes, labels = (torch.from_numpy(one[~image.crowd][:MOST_OBJECTS]) for one in (image.boxes, image.labels))
        if len(labels):
            highest.append((pairwise_iou(boxes, boxes) * (labels[:, None] == labels)).fill_diagonal_(0).amax(dim=1))
    return torch.cat(highest).numpy()
