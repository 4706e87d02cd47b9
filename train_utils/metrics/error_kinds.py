"""Why each false detection is false, and what each kind of error costs in AP50.

The idea is TIDE's (Bolya et al., 2020): put one kind right, leave the others, and see how far AP50 rises.
"""

from dataclasses import dataclass

import numpy as np

from train_utils.metrics.coco import CocoMatches
from train_utils.metrics.curves import RECALL_STEPS, precision_at
from train_utils.metrics.tables import MATCH_IOU, GroundTruth, Predictions, first_claims, overlaps

TOUCH_IOU = 0.1  # below this, a detection has nothing to do with an object


@dataclass(frozen=True)
class Errors:
    """Sorts the errors by kind. Each false detection is in exactly one of the first four masks."""

    wrong_class: np.ndarray  # [D] bool: fits an object of another class, better than any of its own
    poor_box: np.ndarray  # [D] bool: touches an object of its class, but does not fit it
    duplicate: np.ndarray  # [D] bool: fits an object that a better detection took
    background: np.ndarray  # [D] bool: none of these
    missed: np.ndarray  # [G] bool: not found, not even with a wrong class or a poor box
    meant: np.ndarray  # [D]: for a wrong class or a poor box, the row of the object
    unlabelled: np.ndarray  # [D] bool: background detections that touch no label of any class


@dataclass(frozen=True)
class ErrorCost:
    count: int
    cost: float | None  # the rise in AP50 if this kind alone were put right


def find_errors(truth: GroundTruth, found: Predictions, matches: CocoMatches) -> Errors:
    size = len(found.scores)
    own_iou, other_iou, any_iou = np.zeros((3, size))
    own, other = np.full((2, size), -1)
    for rows, columns, iou in overlaps(truth, found):
        any_iou[rows] = iou.max(axis=1)
        same_class = found.labels[rows, None] == truth.labels[columns]
        for best_iou, best, among in ((own_iou, own, same_class), (other_iou, other, ~same_class)):
            candidates = iou * (among & truth.counted[columns])
            best_iou[rows], best[rows] = candidates.max(axis=1), columns.start + candidates.argmax(axis=1)

    false = np.zeros(size, dtype=bool)
    false[matches.ranked] = ~matches.hit[matches.ranked]
    wrong_class = false & (other_iou >= MATCH_IOU) & (other_iou > own_iou)
    duplicate = false & ~wrong_class & (own_iou >= MATCH_IOU)
    poor_box = false & ~wrong_class & ~duplicate & (own_iou >= TOUCH_IOU)
    background = false & ~wrong_class & ~duplicate & ~poor_box

    meant = np.select([wrong_class, poor_box], [other, own], default=-1)
    missed = truth.counted & ~np.isin(np.arange(len(truth.labels)), np.concatenate([matches.target, meant]))
    return Errors(wrong_class, poor_box, duplicate, background, missed, meant, background & (any_iou < TOUCH_IOU))


def error_costs(
    truth: GroundTruth, found: Predictions, matches: CocoMatches, errors: Errors, num_classes: int
) -> dict[str, ErrorCost]:
    objects = truth.per_class(num_classes)
    ranked = matches.ranked

    def ap50(wrong: np.ndarray, to_find: np.ndarray) -> float:
        """Compute AP50 as if the best `wrong` detection of each unfound object were a hit, and the rest were gone."""
        mendable = wrong & (errors.meant >= 0) & ~np.isin(errors.meant, matches.target)
        mended = first_claims(errors.meant, ranked[mendable[ranked]])
        hit, labels = matches.hit, found.labels.copy()
        hit[mended], labels[mended] = True, truth.labels[errors.meant[mended]]
        kept = ranked[(hit | ~wrong)[ranked]]
        hit, labels = hit[kept], labels[kept]
        # A class whose objects were all missed has nothing left to find once they are excused.
        per_class = [
            precision_at(RECALL_STEPS, hit[labels == k + 1], to_find[k]).mean() if to_find[k] else 1.0
            for k in np.flatnonzero(objects)
        ]
        return float(np.mean(per_class))

    none = np.zeros(len(found.scores), dtype=bool)
    baseline = ap50(none, objects) if objects.any() else None

    def cost(members: np.ndarray, wrong: np.ndarray, to_find: np.ndarray) -> ErrorCost:
        return ErrorCost(int(members.sum()), None if baseline is None else ap50(wrong, to_find) - baseline)

    return {
        "wrong_class": cost(errors.wrong_class, errors.wrong_class, objects),
        "poor_box": cost(errors.poor_box, errors.poor_box, objects),
        "duplicate": cost(errors.duplicate, errors.duplicate, objects),
        "background": cost(errors.background, errors.background, objects),
        "missed": cost(errors.missed, none, truth.per_class(num_classes, ~errors.missed)),
    }
