"""Average precision by the rules of the PASCAL VOC devkit."""

import numpy as np

from train_utils.metrics.curves import precision_at, precision_envelope
from train_utils.metrics.tables import MATCH_IOU, GroundTruth, Predictions, first_claims, overlaps

# 0.3, 0.6 and 0.7 come out a hair too large, so a recall of exactly 0.6 falls short. Published scores depend on that.
_ELEVEN_RECALLS = np.linspace(0, 1, 11)


def evaluate_voc(
    truth: GroundTruth, found: Predictions, num_classes: int, min_iou: float = MATCH_IOU
) -> list[tuple[float, float] | tuple[None, None]]:
    """Compute the 11-point and the all-point AP of each class.

    A detection looks only at the object of its class that it overlaps most. If that one is difficult the detection is
    ignored, and if it is taken the detection is false, even when another object would have done.
    """
    target = np.full(len(found.scores), -1)
    for rows, columns, iou in overlaps(truth, found, inclusive=True):
        own = iou * (found.labels[rows, None] == truth.labels[columns])
        target[rows] = np.where(own.max(axis=1) >= min_iou, columns.start + own.argmax(axis=1), -1)

    ranked = np.argsort(-found.scores, kind="stable")
    ranked = ranked[~np.isin(target[ranked], np.flatnonzero(~truth.counted))]
    hit = np.zeros(len(target), dtype=bool)
    hit[first_claims(target, ranked[target[ranked] >= 0])] = True

    hits, labels = hit[ranked], found.labels[ranked]
    return [
        _average_precisions(hits[labels == label], objects) if objects else (None, None)
        for label, objects in enumerate(truth.per_class(num_classes), start=1)
    ]


def _average_precisions(hits: np.ndarray, objects: int) -> tuple[float, float]:
    eleven_point = precision_at(_ELEVEN_RECALLS, hits, objects).mean()
    all_point = precision_envelope(hits)[hits].sum() / objects  # each hit adds 1 / objects of recall
    return float(eleven_point), float(all_point)
