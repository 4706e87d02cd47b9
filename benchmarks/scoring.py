"""Time `score`, with all its diagnostics, against plain pycocotools' twelve numbers on simulated detections.

    python benchmarks/scoring.py [--images 5000] [--classes 80] [--objects 7]

Exits with 1 if the numbers differ or `score` takes more than 1.5 times as long.
"""

import argparse
import contextlib
import io
import sys
import time
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

sys.path.insert(0, str(Path(__file__).parents[1]))

from data_utils.records import AnnotatedImage, Detections
from train_utils.metrics import score
from train_utils.metrics.tables import to_xywh

DETECTIONS = 100
LIMIT = 1.5


def simulate(rng: np.random.Generator, image_id: int, classes: int, objects: int) -> tuple[AnnotatedImage, Detections]:
    """Simulate an image: half of its detections lie near an object, the closer the more confident."""

    def random_boxes(count: int) -> np.ndarray:
        corners = rng.uniform(0, 400, (count, 2))
        return np.hstack([corners, corners + rng.uniform(8, 200, (count, 2))])

    count = 1 + rng.poisson(objects - 1)
    boxes, labels = random_boxes(count), rng.integers(1, classes + 1, count)
    sizes = boxes[:, 2:] - boxes[:, :2]
    difficult, crowd = np.zeros(count, dtype=bool), rng.random(count) < 0.01
    image = AnnotatedImage(Path(f"{image_id}.jpg"), image_id, 640, 640, boxes, labels, sizes.prod(1), difficult, crowd)

    scores = np.sort(rng.random(DETECTIONS))[::-1]
    source, near = rng.integers(0, count, DETECTIONS), rng.random((DETECTIONS, 1)) < 0.5
    noise = rng.uniform(-0.5, 0.5, (DETECTIONS, 4)) * np.tile(sizes[source], 2) * (1 - 0.8 * scores[:, None])
    guessed_boxes = np.where(near, boxes[source] + noise, random_boxes(DETECTIONS))
    guessed_labels = np.where(rng.random(DETECTIONS) < 0.6, labels[source], rng.integers(1, classes + 1, DETECTIONS))
    return image, Detections(guessed_boxes, scores, guessed_labels, best_proposal_iou=rng.random(count))


def time_pycocotools(images: list[AnnotatedImage], found: list[Detections], classes: int) -> tuple[float, np.ndarray]:
    """Time pycocotools' evaluate, accumulate and summarize. Building its input is not held against it."""
    objects = [
        {"image_id": one.id, "category_id": label, "bbox": box, "area": box[2] * box[3], "iscrowd": crowd}
        for one in images
        for box, label, crowd in zip(to_xywh(one.boxes).tolist(), one.labels.tolist(), one.crowd.tolist(), strict=True)
    ]
    results = [
        {"image_id": image.id, "category_id": label, "bbox": box, "score": value}
        for image, one in zip(images, found, strict=True)
        for box, label, value in zip(to_xywh(one.boxes).tolist(), one.labels.tolist(), one.scores.tolist(), strict=True)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": image.id} for image in images],
            "categories": [{"id": label} for label in range(1, classes + 1)],
            "annotations": [one | {"id": number} for number, one in enumerate(objects, start=1)],
        }
        truth.createIndex()
        evaluator = COCOeval(truth, truth.loadRes(results), "bbox")
        start = time.perf_counter()
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return time.perf_counter() - start, evaluator.stats


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--classes", type=int, default=80)
    parser.add_argument("--objects", type=int, default=7, help="the mean number in an image")
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    pairs = [simulate(rng, image_id, args.classes, args.objects) for image_id in range(1, args.images + 1)]
    images, found = [image for image, _ in pairs], [one for _, one in pairs]

    start = time.perf_counter()
    scores = score(images, [f"class {k}" for k in range(args.classes)], found)
    ours = time.perf_counter() - start
    theirs, expected = time_pycocotools(images, found, args.classes)

    same = np.allclose([-1 if value is None else value for value in scores.coco.values()], expected, rtol=0, atol=1e-9)
    print(f"{args.images} images, {DETECTIONS} detections each, {args.classes} classes")
    print(f"score {ours:.1f} s, pycocotools {theirs:.1f} s: {ours / theirs:.2f} times (limit {LIMIT})")
    print("the twelve numbers are equal" if same else "the twelve numbers DIFFER")
    return int(not same or ours > LIMIT * theirs)


if __name__ == "__main__":
    sys.exit(main())
