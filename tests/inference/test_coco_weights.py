"""Detection with no training. The files are torchvision's in their keys and shapes, with random values, on loopback."""

import hashlib
import json
import re
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch
from network.network_helpers import assert_same_detections, enliven, photos
from toy_data import cli, load

import faster_rcnn
from benchmarks.reference import torchvision_model
from data_utils.errors import UserError
from faster_rcnn import Detector
from faster_rcnn.presets import COCO_MODEL, PRESETS, preset
from faster_rcnn.weights.downloads import Download

SMALL = "mobilenet_v3_large_320_fpn"
AIRPLANE, COUCH = 5, 63


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The file, and the model that torchvision makes of it."""
    torch.manual_seed(0)
    model, path = enliven(torchvision_model(preset(SMALL), 91)), tmp_path_factory.mktemp("published") / "file"
    with torch.no_grad():
        model.roi_heads.box_predictor.cls_score.bias[[AIRPLANE, COUCH]] += 6
    old = {
        re.sub(r"(_blocks\.\d)\.0", r"\1", key).replace("head.conv.0.0", "head.conv"): value
        for key, value in model.state_dict().items()
    }
    torch.save(old, path)
    return path.rename(
        path.with_name(f"fasterrcnn_{SMALL}-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth")
    ), model


@pytest.fixture
def fetched(published, tmp_path, monkeypatch):
    """The paths that were asked for."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            paths.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=published[0].parent)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        download = Download.from_url("none.pth", f"http://127.0.0.1:{server.server_port}/{published[0].name}")
        for name in (COCO_MODEL, SMALL):
            monkeypatch.setitem(PRESETS, name, replace(PRESETS[name], coco=download))
        yield paths
        server.shutdown()


def test_predict_without_a_run_downloads_a_detector_once(toy, fetched, tmp_path, capsys):
    photo = toy / "JPEGImages/toy00.png"
    assert cli("predict", photo, "--output-dir", "first", "--score-threshold", 0.2, "--min-size", 128) == 0
    said = capsys.readouterr().out
    assert "COCO" in said and "guesses" not in said and (requests := len(fetched))
    found = json.loads((tmp_path / "first/detections.jsonl").read_text())["detections"]
    assert {"airplane", "couch"} & {one["name"] for one in found}
    (tmp_path / "coco").mkdir()  # a data set of that name
    detector = Detector.load("coco", "cpu", min_size=128)
    assert detector.predict(photo, 0.2).names == [one["name"] for one in found] and len(fetched) == requests


@torch.no_grad()
def test_a_presets_name_and_its_file_give_torchvisions_detections(published, fetched):
    path, theirs = published
    images = photos()
    for ours in (Detector.load(SMALL, "cpu"), Detector.load(path, "cpu")):
        assert ours.engine.settings.name == SMALL
        assert_same_detections(ours.engine.model(images), theirs(images))
    assert_same_detections(faster_rcnn.create_model(SMALL, weights="coco").eval()(images), theirs(images))


def test_names_without_coco_weights_are_refused(fetched):
    with pytest.raises(UserError, match=f"no COCO weights for dinov2_fpn.*{SMALL}"):
        Detector.load("dinov2_fpn")
    with pytest.raises(UserError, match="no weights at cocoa"):
        Detector.load("cocoa")
    with pytest.raises(UserError, match="Leave --model out"):
        Detector.load(SMALL, model="resnet50_fpn")


def test_vocs_names_are_scored_exported_and_trained_as_cocos(toy, fetched, tmp_path):
    def named(folder, **names):
        for path in (shutil.copytree(toy, tmp_path / folder) / "Annotations").iterdir():
            path.write_text(re.sub("red|blue", lambda name: names[name[0]], path.read_text()))
        return folder

    def detections(data, weights):
        scores = faster_rcnn.validate(weights_path=weights, data_path=data, output_dir=f"{data}-{weights}")
        return list(scores.per_class), json.loads((tmp_path / f"{data}-{weights}/detections.json").read_text())

    names, found = detections(voc := named("voc", red="aeroplane", blue="sofa"), SMALL)
    assert names == ["aeroplane", "sofa"] and {one["category_id"] for one in found} == {1, 2}
    assert detections(named("own", red="airplane", blue="couch"), SMALL) == (["airplane", "couch"], found)
    assert cli("export", "--weights-path", SMALL) == 0
    assert detections(voc, f"{SMALL}.onnx")[0] == names
    with pytest.raises(UserError, match="not among the classes"):
        detections(named("other", red="aeroplane", blue="platelet"), SMALL)

    run = faster_rcnn.train(data_path=voc, init="coco", epochs=1, min_size=64, lr=1e-9, device="cpu")
    saved = load(run.last)
    assert (
        saved["model_settings"]["name"] == COCO_MODEL
        and saved["model"]["roi_heads.box_predictor.cls_score.bias"][1] > 5
    )
