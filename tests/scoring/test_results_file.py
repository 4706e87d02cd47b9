import json
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from scoring_cases import A, found, image, random_scene

from data_utils.errors import UserError
from my_dataset import VOCDataSet
from train_utils.metrics import read_coco_results, score, write_coco_results

ENTRY = {"image_id": 1, "category_id": 7, "bbox": [10, 20, 30, 40], "score": 0.5}


def named(*names):
    return [image(id=number, path=f"{name}.jpg") for number, name in enumerate(names, start=1)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.json"


def counts(path, images, ids, **options):
    path.write_text(json.dumps([ENTRY | {"image_id": image_id} for image_id in ids]))
    return [len(one.scores) for one in read_coco_results(path, images, [7], **options)]


def test_a_written_file_scores_the_same(path):
    images, classes, detections = random_scene(0)
    write_coco_results(path, images, [90, 0, 5, 7], detections)
    again = read_coco_results(path, images, [90, 0, 5, 7])
    assert score(images, classes, again).as_json() == score(images, classes, detections).as_json()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_boxes_become_corners_best_first(path, encoding):
    path.write_text(json.dumps([ENTRY, ENTRY | {"image_id": 1.0, "category_id": 3.0, "score": 0.9}]), encoding)
    first, second = read_coco_results(path, named("a", "b"), [3, 7])
    assert first.boxes.tolist() == [[10, 20, 40, 60]] * 2
    assert (first.scores.tolist(), first.labels.tolist()) == ([0.9, 0.5], [1, 2])
    assert second.boxes.shape == (0, 4)


def test_no_detections_at_all(path):
    write_coco_results(path, named("a"), [7], [found()])
    assert json.loads(path.read_text()) == []
    assert read_coco_results(path, named("a"), [7])[0].labels.dtype == np.int64


def test_ids_may_be_stems_names_or_paths(path):
    assert counts(path, named("000002", "b"), ["000002", "b", "b.jpg", "C:\\photos\\b.jpg"]) == [1, 3]
    assert counts(path, named("\u00e9", "o\u0308"), ["e\u0301", "\u00f6"]) == [1, 1]


def test_a_coco_id_in_quotes_is_taken_unless_it_names_another_image(path):
    images = [image(id=42, path="7.jpg"), image(id=7, path="b.jpg")]
    assert counts(path, images, ["42"]) == [1, 0]
    with pytest.raises(UserError, match="2 images go by '7'"):
        counts(path, images, ["7"])


def test_numbers_that_only_fit_the_file_names_are_read_as_those(path):
    assert counts(path, named("000002", "000005", "000009"), [2, 9, 9]) == [1, 0, 2]
    assert counts(path, named("2008_000002", "2008_000005"), [2008000005]) == [0, 1]


def test_numbers_that_only_fit_positions_are_read_as_those(path):
    assert counts(path, named("000002", "000005", "000009"), [1, 2, 2]) == [1, 2, 0]


def test_numbers_that_fit_both_ways_are_refused_if_it_matters(path):
    with pytest.raises(UserError, match=r"image_id 2 could be .* 000005\.jpg, or 000002\.jpg"):
        counts(path, named("000002", "000005"), [2])
    assert counts(path, named("000002", "000005"), [2], trust_ids=True) == [0, 1]
    assert counts(path, named("000001", "000002"), [2]) == [0, 1]


def test_the_data_set_class_numbers_its_images_as_results_files_do(path, toy):
    data = VOCDataSet(toy)
    entries = [
        {
            "image_id": target["image_id"].item(),
            "category_id": label,
            "bbox": [*box[:2], box[2] - box[0], box[3] - box[1]],
            "score": 1,
        }
        for _, target in data
        for box, label in zip(target["boxes"].tolist(), target["labels"].tolist(), strict=True)
    ]
    path.write_text(json.dumps(entries))
    assert score(data.images, data.classes, read_coco_results(path, data.images, [1, 2])).coco["AP"] == pytest.approx(1)

    path.write_text(json.dumps([entry | {"image_id": entry["image_id"] - 1} for entry in entries[2:]]))
    with pytest.raises(UserError, match="seem to count from 0"):
        read_coco_results(path, data.images, [1, 2])


def test_our_own_files_are_never_in_doubt(path):
    write_coco_results(path, named("2", "1"), [7], [found((A, 0.9)), found()])
    assert [len(one.scores) for one in read_coco_results(path, named("2", "1"), [7])] == [1, 0]
    assert [len(one.scores) for one in read_coco_results(path, named("1", "2"), [7])] == [0, 1]
    with pytest.raises(UserError, match="another split"):
        read_coco_results(path, named("3", "4"), [7])


def test_images_with_one_name_are_told_apart_by_id(path):
    images = named("day/a", "night/a")
    write_coco_results(path, images, [7], [found(), found((A, 0.9))])
    assert [len(one.scores) for one in read_coco_results(path, images, [7])] == [0, 1]
    with pytest.raises(UserError, match="2 images go by 'a'"):
        counts(path, images, ["a"])


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (ENTRY | {"image_id": 0}, "image_id 0 is none of the 1 images"),
        (ENTRY | {"image_id": [1]}, "image_id [1] is none"),
        (ENTRY | {"image_id": True}, "image_id True is none"),
        (ENTRY | {"category_id": 0}, "category_id 0 is not one of"),
        (ENTRY | {"category_id": [7]}, "category_id [7] is not one of"),
        (ENTRY | {"bbox": [1, 2, 3]}, "four finite numbers"),
        (ENTRY | {"bbox": [1, 2, 3, float("inf")]}, "four finite numbers"),
        (ENTRY | {"bbox": [1, 2, 3, 10**400]}, "four finite numbers"),
        (ENTRY | {"bbox": [1, 2, -3, 4]}, "negative size"),
        (ENTRY | {"score": float("nan")}, "score must be a finite number"),
        (ENTRY | {"score": "high"}, "score must be a finite number"),
        ({"image_id": 1}, "no category_id"),
        ([1, 2], "expected an object"),
    ],
)
def test_a_bad_entry_is_named(path, entry, cause):
    path.write_text(json.dumps([ENTRY, entry]))
    with pytest.raises(UserError) as caught:
        read_coco_results(path, named("a"), [7])
    assert f"{path}, entry 2: " in str(caught.value)
    assert cause in str(caught.value)


@pytest.mark.parametrize("content", [b"", b"{}\n{}", b'{"annotations": []}', b"\xff\xd8\xff", b"[" * 10**5], ids=len)
def test_other_files_are_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(UserError, match=r"results\.json:? is (not a COCO results file|cut off|nested|not UTF-8)"):
        read_coco_results(path, named("a"), [7])


def test_a_missing_file(path):
    with pytest.raises(UserError, match=r"results\.json: cannot be read"):
        read_coco_results(path, named("a"), [7])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda x1, y1, x2, y2: [x1, y1, x2, y2], "corners"),
        (lambda x1, y1, x2, y2: [x1 / 500, y1 / 500, (x2 - x1) / 500, (y2 - y1) / 500], "fractions"),
        (lambda x1, y1, x2, y2: [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1], "centres"),
        (lambda x1, y1, x2, y2: [x1, y1, x2 - x1, y2 - y1], None),
    ],
)
@pytest.mark.parametrize("box", [[30, 40, 70, 90], [300, 300, 450, 480]])
def test_boxes_in_another_format_are_refused_by_name(path, box, write, cause):
    images = [replace(one, width=500, height=500, boxes=np.array([box], float)) for one in named(*"abcdef")]
    path.write_text(json.dumps([ENTRY | {"image_id": one.id, "bbox": write(*box)} for one in images]))
    with pytest.raises(UserError, match=cause) if cause else nullcontext():
        assert read_coco_results(path, images, [7])[0].boxes.tolist() == [box]
