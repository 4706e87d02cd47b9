"""How many objects the RPN hands on. The second stage can hardly find one that no proposal covers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from data_utils.records import Detections
from train_utils.metrics.coco import CocoMatches
from train_utils.metrics.tables import MATCH_IOU, GroundTruth


@dataclass(frozen=True)
class ProposalRecall:
    recall50: float  # share of the objects that a proposal covers with IoU 0.5 or more
    recall75: float
    recall50_by_size: dict[str, float | None]  # COCO's small, medium and large
    lost_by_rpn: int  # objects that no detection of any score found, and no proposal covered
    lost_by_roi_heads: int  # objects that no detection of any score found, although a proposal covered them


def proposal_recall(
    truth: GroundTruth, matches: CocoMatches, detections: Sequence[Detections]
) -> ProposalRecall | None:
    """Compute how many objects the proposals cover. Returns None unless they are known for every object."""
    known = [one.best_proposal_iou for one in detections if one.best_proposal_iou is not None]
    if not truth.counted.any() or sum(map(len, known)) != len(truth.labels):
        return None
    iou, areas = np.concatenate(known)[truth.counted], truth.areas[truth.counted]
    covered = iou >= MATCH_IOU
    lost = ~np.isin(np.flatnonzero(truth.counted), matches.target)
    size = np.digitize(areas, [32**2, 96**2])
    return ProposalRecall(
        recall50=float(covered.mean()),
        recall75=float((iou >= 0.75).mean()),
        recall50_by_size={
            name: float(covered[size == index].mean()) if (size == index).any() else None
            for index, name in enumerate(["small", "medium", "large"])
        },
        lost_by_rpn=int((lost & ~covered).sum()),
        lost_by_roi_heads=int((lost & covered).sum()),
    )
