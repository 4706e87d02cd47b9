"""Small and random scenes for the scoring tests."""

from pathlib import Path

import numpy as np

from data_utils.records import AnnotatedImage, Detections

A, B, C, FAR = (0, 0, 100, 100), (200, 0, 300, 100), (400, 0, 500, 100), (0, 300, 100, 400)


def image(boxes=(), labels=None, *, difficult=(), crowd=(), id=1, path=None):
    """`difficult` and `crowd` list the positions of the flagged boxes."""
    boxes = np.array(boxes, dtype=np.float64).reshape(-1, 4)
    positions = np.arange(len(boxes))
    return AnnotatedImage(
        path=Path(path or f"image{id}.jpg"),
        id=id,
        width=640,
        height=480,
        boxes=boxes,
        labels=np.array([1] * len(boxes) if labels is None else labels, dtype=np.int64),
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(axis=1),
        difficult=np.isin(positions, difficult),
        crowd=np.isin(positions, crowd),
    )


def found(*rows, proposals=None):
    """Each row is (box, score) or (box, score, label)."""
    return Detections(
        boxes=np.array([row[0] for row in rows], dtype=np.float64).reshape(-1, 4),
        scores=np.array([row[1] for row in rows], dtype=np.float64),
        labels=np.array([row[2] if len(row) > 2 else 1 for row in rows], dtype=np.int64),
        best_proposal_iou=None if proposals is None else np.array(proposals),
    )


def random_scene(seed, num_images=12, num_classes=4):
    """Overlapping objects of all sizes, with flags, empty images, shuffled ids from 0, equal scores and equal IoUs."""
    rng = np.random.default_rng(seed)

    def random_boxes(count):
        corners = rng.integers(0, 12, (count, 2)) * 8
        return np.hstack([corners, corners + rng.choice([8, 16, 32, 64, 96, 128], (count, 2))])

    images, detections = [], []
    for image_id in rng.permutation(num_images).tolist():
        boxes = random_boxes(rng.integers(0, 9))
        labels = rng.integers(1, num_classes + 1, len(boxes))
        difficult, crowd = (np.flatnonzero(rng.random(len(boxes)) < 0.1) for _ in range(2))
        images.append(image(boxes, labels, difficult=difficult, crowd=crowd, id=image_id))
        guesses = [(box, rng.integers(1, num_classes + 1)) for box in random_boxes(rng.integers(0, 12))]
        for box, label in zip(boxes, labels, strict=True):
            for _ in range(rng.integers(0, 4)):
                guess = label if rng.random() < 0.8 else rng.integers(1, num_classes + 1)
                guesses.append((box + rng.integers(-1, 2, 4) * rng.choice([0, 2, 4]), guess))
        detections.append(found(*((box, rng.integers(1, 20) / 20, label) for box, label in guesses)))
    return images, [f"class {k}" for k in range(1, num_classes + 1)], detections
