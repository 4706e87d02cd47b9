"""Runs and jobs while files vanish, workers die and other jobs start."""

import json
import os
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import active_children

import pytest
from PIL import Image
from toy_data import QUICK, assert_same_weights, cli, load, write_toy_data

import faster_rcnn
from data_utils.io.naming import fresh_folder, reserved
from train_utils.run_folder import newest_weights
from train_utils.step import Trainer


@pytest.fixture
def train(toy, tmp_path, monkeypatch):
    """Two epochs of two steps, with an accident before the first update."""
    data, step = shutil.copytree(toy, tmp_path / "data"), Trainer.step

    def run(accident, *flags):
        accidents = [accident]

        def after_accident(*arguments):
            while accidents:
                accidents.pop()(data)
            return step(*arguments)

        monkeypatch.setattr(Trainer, "step", after_accident)
        return cli("train", "--data-path", data, "--output-dir", tmp_path / "run", "--epochs", 2, *QUICK, *flags)

    return run


@pytest.fixture(scope="module")
def undisturbed(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    assert cli("train", "--data-path", toy, "--output-dir", folder, "--epochs", 2, *QUICK) == 0
    return folder / "last.pth"


def kill_workers(_):
    for worker in active_children():
        worker.kill()


ACCIDENTS = {
    "toy03.png: cannot be read": lambda data: (data / "JPEGImages/toy03.png").unlink(),
    "toy10.png: has changed from 96 x 64 to 9 x 9": lambda data: Image.new("L", (9, 9)).save(
        data / "JPEGImages/toy10.png"
    ),
    "loader worker died": kill_workers,
}


@pytest.mark.parametrize("cause", ACCIDENTS)
def test_an_accident_saves_the_run_which_then_resumes_exactly(train, cause, toy, undisturbed, tmp_path, capsys):
    assert train(ACCIDENTS[cause], "--workers", int("worker" in cause)) == 1
    said = capsys.readouterr().err
    assert cause in said and "--skip-bad-files" in said and load(tmp_path / "run/last.pth")["progress"]["step"] > 0
    shutil.copytree(toy, tmp_path / "data", dirs_exist_ok=True)
    assert cli(*shlex.split(said.splitlines()[-1])[3:]) == 0
    assert_same_weights(tmp_path / "run/last.pth", undisturbed)


@pytest.mark.parametrize("cause", ACCIDENTS)
def test_with_skip_bad_files_it_goes_on_and_can_be_extended(train, cause, tmp_path, capsys):
    assert train(ACCIDENTS[cause], "--workers", int("worker" in cause), "--skip-bad-files") == 0
    assert capsys.readouterr().err.count(cause) == 1
    assert cli("train", "--resume", tmp_path / "run", "--epochs", 3, "--workers", 0) == 0
    assert load(tmp_path / "run/last.pth")["progress"]["step"] == 6


def test_a_run_whose_disk_is_gone_stops_even_so(train, capsys):
    assert train(shutil.rmtree, "--skip-bad-files") == 1
    assert "Saved after step 2" in capsys.readouterr().err


def test_two_jobs_never_take_one_folder(trained, tmp_path, capsys):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: fresh_folder(tmp_path, "val"), range(40)))) == 40
    with reserved(tmp_path / "out"):
        for command in (["validate"], ["predict", trained.parent / "data/JPEGImages/toy00.png"]):
            assert cli(*command, "--weights-path", trained, "--output-dir", tmp_path / "out") == 1
    assert capsys.readouterr().err.count("is in use") == 2


def test_the_newest_run_is_the_one_that_saved_last_at_any_depth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for time, name in enumerate(["a/b/c/best.pth", "best.pth", "d/best.pth", "d/last.pth", "a/b/c/last.pth"]):
        (path := tmp_path / "save_weights" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, (time, time))
    assert newest_weights().as_posix() == "save_weights/a/b/c/best.pth"


def test_going_on_from_a_detector_says_what_it_will_forget(trained, tmp_path, capsys):
    data = write_toy_data(tmp_path / "data")
    (tmp_path / "classes.json").write_text('["blue", "red", "green"]')
    flags = ["train", "--data-path", data, "--init", trained, "--epochs", 1]
    assert cli(*flags, "--only", "red", "--output-dir", tmp_path / "a") == 0
    assert "Dropped from the --init detector, since the data has no such class: blue" in capsys.readouterr().out
    assert (
        cli(*flags, "--rename", "blue=green", "--output-dir", tmp_path / "b", "--classes", tmp_path / "classes.json")
        == 0
    )
    assert "--init detector" not in capsys.readouterr().out
    for path in data.glob("Annotations/*"):
        path.write_text(path.read_text().replace("red", "green"))
    assert cli(*flags, "--classes", tmp_path / "classes.json", "--output-dir", tmp_path / "c") == 0
    assert "will unlearn these, which have no training box: red" in capsys.readouterr().out


def test_a_choice_of_classes_follows_the_run_and_its_results_file(trained, tmp_path):
    whole = faster_rcnn.validate(weights_path=trained, output_dir=tmp_path / "whole")
    red = faster_rcnn.validate(weights_path=trained, only="red", output_dir=tmp_path / "red")
    assert list(red.per_class) == ["red"] and red.coco["AP"] == pytest.approx(whole.per_class["red"].AP)
    for name in ("whole", "red"):
        options = {"data_path": trained.parent / "data", "only": "red", "output_dir": tmp_path / "again"}
        assert faster_rcnn.validate(detections=tmp_path / name / "detections.json", **options).coco == red.coco
    merged = faster_rcnn.validate(weights_path=trained, rename=["red=box", "blue=box"], output_dir=tmp_path / "merged")
    assert list(merged.per_class) == ["box"] and merged.coco["AP50"] > 0.7

    paths = [write_toy_data(tmp_path / name, train, val=0, lists=False) for name, train in (("a", 6), ("b", 9))]
    options = {"rename": "red=rot", "only": "rot", "init": "none", "min_size": 64, "epochs": 1}
    run = faster_rcnn.train(data_path=paths, output_dir=tmp_path / "run", **options)
    run = faster_rcnn.train(resume=run.folder, epochs=2)
    scores = faster_rcnn.validate(weights_path=run.last, output_dir=tmp_path / "scores")
    assert list(scores.per_class) == ["rot"] and scores.coco["AP"] == run.history[-1]["AP"]
    assert scores.images == len(json.loads((run.folder / "config.json").read_text())["split"]["val"])
