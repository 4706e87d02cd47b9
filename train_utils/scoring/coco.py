"""COCO's twelve numbers, from pycocotools' own COCOeval."""

import contextlib
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from train_utils.scoring.tables import MATCH_IOU, Found, Truth, overlaps

Numbers = dict[str, float | None]


class _Metric(NamedTuple):
    table: str  # "precision" or "recall"
    iou: str
    area: str
    limit: int | None  # detections an image; None is the cap


_IOU_ROWS = {"0.50:0.95": slice(None), "0.50": slice(0, 1), "0.75": slice(5, 6)}
_AREAS = ["all", "small", "medium", "large"]
_LIMITS = [1, 10, None]
METRICS = {
    "AP": _Metric("precision", "0.50:0.95", "all", None),
    "AP50": _Metric("precision", "0.50", "all", None),
    "AP75": _Metric("precision", "0.75", "all", None),
    "APs": _Metric("precision", "0.50:0.95", "small", None),
    "APm": _Metric("precision", "0.50:0.95", "medium", None),
    "APl": _Metric("precision", "0.50:0.95", "large", None),
    "AR1": _Metric("recall", "0.50:0.95", "all", 1),
    "AR10": _Metric("recall", "0.50:0.95", "all", 10),
    "AR100": _Metric("recall", "0.50:0.95", "all", None),
    "ARs": _Metric("recall", "0.50:0.95", "small", None),
    "ARm": _Metric("recall", "0.50:0.95", "medium", None),
    "ARl": _Metric("recall", "0.50:0.95", "large", None),
}


@dataclass(frozen=True)
class Matches:
    """What COCOeval made of each detection at IoU 0.5. The diagnostics start here, so they agree with AP50."""

    target: np.ndarray  # [D]: the row of the object that it found, or -1
    ranked: np.ndarray  # rows of the detections that count, best first; those on a crowd or difficult box do not

    @property
    def hit(self) -> np.ndarray:
        return self.target >= 0


def evaluate_coco(
    truth: Truth, found: Found, image_ids: list[int], num_classes: int
) -> tuple[Numbers, list[Numbers], Matches]:
    """The twelve numbers, the same for each class, and the matches at IoU 0.5.

    COCOeval spends its time on each pair of image and class. It is spared most of them, with no change in the numbers:
    it gets one class at a time, and the detections that cannot match anything all sit in one spare, empty image.
    """
    # pycocotools ranks equal scores by image id. It is given places for scores, so that the spare image changes no tie.
    ranked = np.lexsort((np.array(image_ids)[found.image], -found.scores))
    places = np.argsort(ranked)
    homes = np.where(_needs_its_image(truth, found), found.image, len(image_ids))
    areas = found.boxes[:, 2] * found.boxes[:, 3]

    target = np.full(len(found.scores), -1)
    ignored = np.zeros(len(found.scores), dtype=bool)
    # As in COCOeval: [IoU, recall step, class, area, limit] and [IoU, class, area, limit], -1 where undefined.
    precision, recall = np.full((10, 101, num_classes, 4, 3), -1.0), np.full((10, num_classes, 4, 3), -1.0)
    for label in range(1, num_classes + 1):
        rows = np.flatnonzero(truth.labels == label)
        if not len(rows):
            continue
        objects = _annotations(rows, image_id=truth.image, bbox=truth.boxes, area=truth.areas, iscrowd=~truth.counted)
        rows = np.flatnonzero(found.labels == label)
        detections = _annotations(rows, image_id=homes, bbox=found.boxes, area=areas, score=-places)
        evaluator = _run(objects, detections)
        precision[:, :, label - 1] = evaluator.eval["precision"][:, :, 0]
        recall[:, label - 1] = evaluator.eval["recall"][:, 0]
        for record in evaluator.evalImgs[: len(evaluator.params.imgIds)]:  # the records for area "all" come first
            rows = np.array(record["dtIds"], dtype=np.int64) - 1
            target[rows] = record["dtMatches"][0] - 1
            ignored[rows] = record["dtIgnore"][0]
    target[ignored] = -1
    per_class = [_summarise(precision[:, :, k], recall[:, k]) for k in range(num_classes)]
    return _summarise(precision, recall), per_class, Matches(target, ranked[~ignored[ranked]])


def _needs_its_image(truth: Truth, found: Found) -> np.ndarray:
    """[D] bool: the detection may match an object, or may keep another out of the ten that AR1 and AR10 look at."""
    needed = np.zeros(len(found.scores), dtype=bool)
    for rows, columns, iou in overlaps(truth, found, crowds=True):
        same_class = found.labels[rows, None] == truth.labels[columns]
        among_first_ten = same_class.cumsum(axis=0) <= 10
        needed[rows] = (same_class & ((iou >= MATCH_IOU) | among_first_ten)).any(axis=1)
    return needed


def _annotations(rows: np.ndarray, **columns: np.ndarray) -> list[dict[str, Any]]:
    # Ids are row + 1, because COCOeval takes a match with id 0 for no match.
    values = zip((rows + 1).tolist(), *(column[rows].tolist() for column in columns.values()), strict=True)
    keys = ["id", *columns]
    return [dict(zip(keys, row, strict=True), category_id=1) for row in values]


def _run(objects: list[dict[str, Any]], detections: list[dict[str, Any]]) -> COCOeval:
    images = [{"id": image_id} for image_id in {entry["image_id"] for entry in objects + detections}]

    def indexed(annotations: list[dict[str, Any]]) -> COCO:
        coco = COCO()
        coco.dataset = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(indexed(objects), indexed(detections), "bbox")
        evaluator.params.maxDets = [1, 10, 10 + len(detections)]  # the table of detections is capped already
        evaluator.evaluate()
        evaluator.accumulate()
    return evaluator


def _summarise(precision: np.ndarray, recall: np.ndarray) -> Numbers:
    """The means that COCOeval.summarize() takes. It cannot be used itself: with any cap but 100, its AP is -1."""
    numbers: Numbers = {}
    for name, metric in METRICS.items():
        table = precision if metric.table == "precision" else recall
        values = table[_IOU_ROWS[metric.iou], ..., _AREAS.index(metric.area), _LIMITS.index(metric.limit)]
        defined = values[values >= 0]
        numbers[name] = float(defined.mean()) if len(defined) else None
    return numbers


def summary_lines(numbers: Mapping[str, float | None], cap: int) -> list[str]:
    """The twelve lines in pycocotools' layout, which scripts parse; there, -1 means undefined."""
    lines = []
    for name, metric in METRICS.items():
        title = f"Average {metric.table.title()}"
        value = numbers[name]
        lines.append(
            f" {title:<18} ({name[:2]}) @[ IoU={metric.iou:<9} | area={metric.area:>6} | "
            f"maxDets={metric.limit or cap:>3} ] = {-1 if value is None else value:.3f}"
        )
    return lines
