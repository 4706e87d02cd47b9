"""The scores against published figures, plain pycocotools, and the VOC rule written as a loop."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scoring_cases import found, image, random_scene

import faster_rcnn
from train_utils.metrics import score, write_coco_results
from train_utils.metrics.tables import found_table, truth_table
from train_utils.metrics.voc import evaluate_voc

CASES = Path(__file__).resolve().parents[3] / "shared" / "data" / "metric-cases"
published = pytest.mark.skipif(not CASES.is_dir(), reason="needs ../shared/data/metric-cases")


def corners(x, y, width, height):
    x, y, width, height = map(float, (x, y, width, height))
    return x, y, x + width, y + height


@published
def test_published_coco_scores(tmp_path):
    for entry in json.loads((CASES / "coco/ground_truth.json").read_text())["images"]:
        Image.new("L", (entry["width"], entry["height"])).save(tmp_path / entry["file_name"])
    data = shutil.copy(CASES / "coco/ground_truth.json", tmp_path)
    options = {"detections": CASES / "coco/detections.json", "output_dir": tmp_path.with_name("published")}

    scores = faster_rcnn.validate(data_path=data, split="all", **options)

    precisions = [0.503647, 0.696973, 0.571667, 0.593252, 0.557991, 0.489363]
    recalls = [0.386813, 0.593680, 0.595353, 0.654764, 0.603130, 0.553744]
    assert list(scores.coco.values()) == pytest.approx(precisions + recalls, abs=5e-7)


@published
@pytest.mark.parametrize(
    ("iou", "expected"),
    [(0.1, (0.33333333, 0.33719807)), (0.3, (0.26839827, 0.24568668)), (0.5, (0.03030303, 0.02222222))],
)
def test_published_voc_scores(iou, expected):
    def rows(folder):
        for path in sorted((CASES / "voc" / folder).iterdir()):
            yield [line.split()[1:] for line in path.read_text().splitlines() if line.strip()]

    images = [image([corners(*row) for row in one]) for one in rows("ground_truth")]
    detections = [found(*((corners(*row[1:]), float(row[0])) for row in one)) for one in rows("detections")]

    [result] = evaluate_voc(truth_table(images), found_table(detections, 100), 1, iou)
    assert result == pytest.approx(expected, abs=5e-9)


def plain_pycocotools(images, classes, results_path, cap=100):
    annotations = [
        {
            "image_id": one.id,
            "category_id": label,
            "bbox": [*box[:2], *box[2:] - box[:2]],
            "area": area,
            "iscrowd": flag,
        }
        for one in images
        for box, label, area, flag in zip(one.boxes, one.labels, one.areas, one.difficult | one.crowd, strict=True)
    ]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": one.id} for one in images],
        "categories": [{"id": k + 1} for k in range(len(classes))],
        "annotations": [one | {"id": number} for number, one in enumerate(annotations, start=1)],
    }
    truth.createIndex()
    evaluator = COCOeval(truth, truth.loadRes(str(results_path)), "bbox")
    evaluator.params.maxDets = [1, 10, cap]
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator


@pytest.mark.parametrize("seed", range(24))
def test_coco_scores_and_text_are_those_of_pycocotools(seed, tmp_path, capsys):
    images, classes, detections = random_scene(seed, num_images=[2, 12][seed % 2], num_classes=1 + seed % 5)
    write_coco_results(tmp_path / "results.json", images, range(1, len(classes) + 1), detections)
    scores = score(images, classes, detections)
    assert capsys.readouterr().out == ""

    evaluator = plain_pycocotools(images, classes, tmp_path / "results.json")
    evaluator.summarize()

    assert [-1 if value is None else value for value in scores.coco.values()] == pytest.approx(evaluator.stats)
    assert scores.summary().splitlines()[:12] == capsys.readouterr().out.splitlines()[-12:]
    for k, name in enumerate(classes):
        curve = evaluator.eval["precision"][0, :, k, 0, 2]
        if curve[0] < 0:
            assert scores.per_class[name].AP50 is None
        else:
            assert pytest.approx(curve.mean()) == scores.per_class[name].AP50
            assert scores.pr_curves[name] == pytest.approx(curve)


@pytest.mark.parametrize("seed", range(4))
def test_a_cap_cuts_each_class_of_an_image_as_pycocotools_does(seed, tmp_path):
    images, _, detections = random_scene(seed, num_classes=1)
    # Twice the scene, as two classes, so that a cap on the whole image would give another answer.
    images = [image([*one.boxes] * 2, np.repeat([1, 2], len(one.boxes)), id=one.id) for one in images]
    detections = [
        found(*((*row, k) for k in (1, 2) for row in zip(d.boxes, d.scores, strict=True))) for d in detections
    ]
    classes = ["one", "two"]
    assert max(len(one.labels) for one in detections) > 2 * 11
    write_coco_results(tmp_path / "results.json", images, [1, 2], detections)

    precision = plain_pycocotools(images, classes, tmp_path / "results.json", cap=11).eval["precision"]

    assert score(images, classes, detections, 11).coco["AP"] == pytest.approx(precision[..., 0, 2].mean())


@pytest.mark.parametrize("seed", range(3))
def test_a_coco_file_scores_through_the_command_as_in_pycocotools(seed, tmp_path):
    """Crowded images with crowds, boxes past the edge, decimals, and overlaps of exactly one half."""
    rng = np.random.default_rng(seed)
    boxes = np.hstack([rng.integers(-800, 19000, (180, 2)), rng.integers(500, 3000, (180, 2)) * 2]) / 100
    objects = [
        {
            "id": n + 1,
            "image_id": 5 + n % 2,
            "category_id": 3 + n % 3,
            "bbox": box,
            "area": box[2] * box[3],
            "iscrowd": n % 17 == 0,
        }
        for n, box in enumerate(boxes.tolist())
    ]
    changes = [(1, 1, 0.5, 1), (1, 1, 1, 0.75), (1, 1, 1, 1), (1.02, 1, 1.3, 1)]
    results = [
        one
        | {
            "bbox": (one["bbox"] * np.array(changes[rng.integers(4)])).round(4).tolist(),
            "score": rng.integers(1, 50) / 50,
        }
        for one in objects * 2
    ]
    (tmp_path / "data").mkdir()
    images = [{"id": id, "file_name": f"{id}.png"} for id in (5, 6)]
    for one in images:
        Image.new("L", (200, 200)).save(tmp_path / "data" / one["file_name"])
    categories = [{"id": id, "name": f"class {id}"} for id in (3, 4, 5)]
    (tmp_path / "data/val.json").write_text(
        json.dumps({"info": {}, "images": images, "annotations": objects, "categories": categories})
    )
    (tmp_path / "results.json").write_text(json.dumps(results))

    scores = faster_rcnn.validate(
        data_path=tmp_path / "data", detections=tmp_path / "results.json", output_dir=tmp_path / "out"
    )

    truth = COCO(tmp_path / "data/val.json")
    evaluator = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert [-1 if value is None else value for value in scores.coco.values()] == pytest.approx(
        evaluator.stats, abs=1e-12
    )


def test_pycocotools_gets_a_crowded_image_in_small_pieces(monkeypatch):
    corners = np.random.default_rng(0).uniform(0, 2000, (600, 2))
    boxes, sizes, compute = np.hstack([corners, corners + 30]), [], COCOeval.computeIoU
    monkeypatch.setattr(COCOeval, "computeIoU", lambda *words: sizes.append(np.size(iou := compute(*words))) or iou)
    assert score([image(boxes)], ["a"], [found(*((box, 0.9) for box in boxes))], 600).coco["AP"] == 1
    assert sum(sizes) < 20 * len(boxes)


def pixel_iou(a, b):
    width, height = (max(0, min(a[i + 2], b[i + 2]) - max(a[i], b[i]) + 1) for i in (0, 1))
    area_a, area_b = ((box[2] - box[0] + 1) * (box[3] - box[1] + 1) for box in (a, b))
    return width * height / (area_a + area_b - width * height)


def voc_by_loop(images, detections, label):
    total = sum(int(((one.labels == label) & ~one.difficult & ~one.crowd).sum()) for one in images)
    if not total:
        return None, None
    guesses = [
        (confidence, i, box)
        for i, one in enumerate(detections)
        for box, confidence, guess in zip(one.boxes, one.scores, one.labels, strict=True)
        if guess == label
    ]
    taken, points = set(), []
    for _, i, box in sorted(guesses, key=lambda guess: -guess[0]):
        ious = {j: pixel_iou(box, other) for j, other in enumerate(images[i].boxes) if images[i].labels[j] == label}
        best = max(ious, key=ious.get, default=None)
        if best is not None and ious[best] >= 0.5:
            if images[i].difficult[best] or images[i].crowd[best]:
                continue
            taken.add((i, best))
        points.append((len(taken) / total, len(taken) / (len(points) + 1)))

    def mean_precision(recalls):
        return np.mean([max((p for r, p in points if r >= recall), default=0) for recall in recalls])

    eleven = mean_precision(n * 0.1 for n in range(11))
    return eleven, mean_precision((n + 1) / total for n in range(total))


@pytest.mark.parametrize("seed", range(24))
def test_voc_scores_are_those_of_a_plain_loop(seed):
    images, classes, detections = random_scene(seed, num_images=[2, 12][seed % 2], num_classes=1 + seed % 5)
    scores = score(images, classes, detections)
    for label, one in enumerate(scores.per_class.values(), start=1):
        assert (one.AP_11point, one.AP_allpoint) == pytest.approx(voc_by_loop(images, detections, label))
