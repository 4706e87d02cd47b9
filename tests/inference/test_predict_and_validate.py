import json
import random
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image
from toy_data import ROOT, cli, finish, load, read_results, start

import faster_rcnn
from data_utils.dataset import load_dataset
from data_utils.settings import DataSettings


@pytest.fixture
def photos(trained, tmp_path):
    folder = tmp_path / "photos"
    for name, number in (("a/same.png", 160), ("b/same.png", 161)):
        (folder / name).parent.mkdir(parents=True)
        shutil.copy(trained.parent / f"data/JPEGImages/toy{number}.png", folder / name)
    return folder


@pytest.fixture
def predict(trained, tmp_path):
    return lambda *words: cli("predict", "--weights-path", trained, "--output-dir", tmp_path / "out", *words)


def lines(folder):
    return [json.loads(line) for line in (folder / "detections.jsonl").read_text().splitlines()]


def test_the_scripts_take_the_newest_run_from_any_directory(trained, photos, tmp_path):
    shutil.copytree(trained, tmp_path / "save_weights/older")
    (tmp_path / "save_weights/newer").mkdir()
    shutil.copy(trained / "best.pth", tmp_path / "save_weights/newer")
    (tmp_path / "transforms.py").write_text("raise SystemExit('a file of the user was imported')")
    processes = [
        start(ROOT / "predict.py", photos / "a/same.png", cwd=tmp_path),
        start(ROOT / "validation.py", cwd=tmp_path),
    ]
    assert all("newer/best.pth" in finish(process) for process in processes)
    (folder,) = (tmp_path / "predictions").iterdir()
    assert len(lines(folder)[0]["detections"]) == 2 and Image.open(folder / "same.png").size == (96, 64)
    record = next(tmp_path.rglob("record_mAP.txt")).read_text().splitlines()
    assert record[0].startswith(" Average Precision  (AP) @[ IoU=0.50:0.95 | area=   all | maxDets=100 ] = 0.")


def test_a_bad_file_is_named_and_the_rest_go_on(predict, photos, tmp_path, capsys):
    (photos / "a/broken.jpg").write_bytes(b"\xff\xd8\xff")
    (photos / "a/broken.mp4").write_bytes(b"not a video")
    assert predict(photos) == 1
    errors = capsys.readouterr().err
    assert "broken.jpg" in errors and "broken.mp4" in errors
    assert len(lines(tmp_path / "out")) == 2 and (tmp_path / "out/b/same.png").exists()


def test_nothing_is_overwritten(trained, photos):
    before = (photos / "a/same.png").read_bytes()
    (photos / "a/detections.jsonl").write_text("earlier")
    assert cli("predict", *photos.rglob("*.png"), "--weights-path", trained, "--output-dir", photos / "a") == 0
    assert (photos / "a/same.png").read_bytes() == before
    assert (photos / "a/detections-earlier.jsonl").read_text() == "earlier" and len(lines(photos / "a")) == 2
    assert sorted(path.name for path in (photos / "a").glob("*.png")) == ["same-2.png", "same-3.png", "same.png"]


@pytest.mark.parametrize("kind", ["voc", "coco", "yolo"])
def test_saved_labels_read_back(predict, photos, tmp_path, kind):
    assert predict(photos, "--save-labels", kind) == 0
    data = load_dataset(DataSettings(data_path=tmp_path / f"out/labelled_{kind}"))
    read = [
        [data.classes[k - 1], *box]
        for image in data.splits["all"]
        for k, box in zip(image.labels, image.boxes, strict=True)
    ]
    said = [[found["name"], *found["box"]] for line in lines(tmp_path / "out") for found in line["detections"]]
    assert len(said) == 4 and sorted(read) == [pytest.approx(row, abs=0.02) for row in sorted(said)]


def test_video(predict, photos, trained, tmp_path):
    picture = Image.open(photos / "a/same.png").crop((0, 0, 95, 63))  # H.264 cannot hold odd sides
    with av.open(tmp_path / "clip.avi", "w") as container:
        stream = container.add_stream("ffv1", rate=10, width=95, height=63, pix_fmt="bgr0")
        for _ in range(5):
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
    assert predict(tmp_path / "clip.avi") == 0
    found = len(faster_rcnn.Detector.load(trained, "cpu").predict(picture))
    assert found >= 2
    assert [(line["frame"], len(line["detections"])) for line in lines(tmp_path / "out")] == [
        (frame, found) for frame in range(5)
    ]
    with av.open(tmp_path / "out/clip.mp4") as container:
        assert [frame.time for frame in container.decode(video=0)] == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])


def test_explain(predict, photos, tmp_path):
    assert predict(photos / "a/same.png", "--explain") == 0
    pictures = [Image.open(path).tobytes() for path in (tmp_path / "out/same_explained").iterdir()]
    assert len(set(pictures)) == 6


def test_validation_repeats_training_and_its_own_results_file_whatever_the_class_order(trained, tmp_path):
    best = max(row["AP"] for row in read_results(trained))
    assert faster_rcnn.validate(weights_path=trained, output_dir=tmp_path / "a").coco["AP"] == pytest.approx(
        best, abs=1e-5
    )

    checkpoint = load(trained / "best.pth")
    checkpoint["classes"].reverse()
    for key, value in checkpoint["model"].items():
        if "box_predictor" in key:
            value.copy_(value.unflatten(0, (3, -1))[[0, 2, 1]].flatten(0, 1))
    torch.save(checkpoint, tmp_path / "reversed.pth")
    from_model = faster_rcnn.validate(weights_path=tmp_path / "reversed.pth", output_dir=tmp_path / "b")
    options = {"data_path": trained.parent / "data", "output_dir": tmp_path / "c"}
    from_file = faster_rcnn.validate(detections=tmp_path / "b/detections.json", **options)
    assert [from_model.coco["AP"], from_file.coco["AP"]] == pytest.approx([best, best], abs=1e-5)
    assert from_model.rpn is not None and (tmp_path / "c/report.html").exists()


def test_no_detections_is_a_score_of_zero(trained, tmp_path):
    checkpoint = load(trained / "best.pth")
    checkpoint["model"]["roi_heads.box_predictor.cls_score.bias"][0] = 1e4
    torch.save(checkpoint, tmp_path / "blind.pth")
    assert faster_rcnn.validate(weights_path=tmp_path / "blind.pth", output_dir=tmp_path).coco["AP"] == 0


def test_the_cap_rises_for_a_crowded_image(trained, tmp_path):
    data = shutil.copytree(trained.parent / "data", tmp_path / "data")
    box = "<object><name>red</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>{}</xmax><ymax>9</ymax></bndbox></object>"
    boxes = "".join(box.format(9 + number / 4) for number in range(120))
    (data / "Annotations/toy160.xml").write_text(f"<annotation>{boxes}</annotation>")
    options = {"weights_path": trained, "data_path": data, "output_dir": tmp_path / "out"}
    assert [faster_rcnn.validate(**options, max_detections=cap).max_detections for cap in (None, 1)] == [200, 1]


def test_a_run_folder_is_no_place_for_a_validation(trained, capsys):
    assert cli("validate", "--weights-path", trained, "--output-dir", trained) == 1
    assert "holds a run" in capsys.readouterr().err


def test_validate_leaves_the_callers_random_state_alone(trained, tmp_path):
    def draws(work):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        work()
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws(lambda: faster_rcnn.validate(weights_path=trained, output_dir=tmp_path)) == draws(lambda: None)
