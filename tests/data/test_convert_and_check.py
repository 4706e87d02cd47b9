import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import yaml
from data_samples import CAT, DOG, SHARED, beside, coco, element, load, photo, put, read, snapshot, voc
from PIL import Image
from pycocotools.coco import COCO

from data_utils.errors import UserError
from data_utils.formats.writers import write_dataset
from data_utils.synthetic import write_demo_data
from faster_rcnn.commands import check, convert, split

FORMATS = ["voc", "coco", "yolo"]


def converted(source, to, output):
    convert.run(convert.Settings(data_path=source, to=to, output_dir=output))
    return output


def round_trip(source, scratch):
    expected = read(source)
    for to in ("coco", "yolo", "voc"):
        source = converted(source, to, scratch / to)
        assert read(source, list(expected)) == expected
    return expected


def test_a_round_trip_keeps_random_boxes_to_the_digit(tmp_path):
    corners = np.sort(np.random.default_rng(0).uniform(0, 60, (40, 2, 2)).round(3), axis=1).reshape(-1, 4).tolist()
    lists = {"train": "ab", "val": "c", "trainval": "abc", "night": "e"}
    data = voc(tmp_path / "data", lists, a=[("cat", *box) for box in corners], b=[], c=[DOG], d=[CAT], e=[DOG])
    assert list(round_trip(data, tmp_path)) == ["train", "val", "night", "trainval", "unlisted"]


@pytest.mark.skipif(not (SHARED / "bccd").is_dir(), reason="needs the BCCD data")
def test_a_round_trip_keeps_every_box_of_bccd(tmp_path):
    splits = round_trip(SHARED / "bccd", tmp_path)
    assert sum(len(boxes) for name in ("train", "val", "test") for boxes in splits[name].values()) == 4886


@pytest.mark.parametrize("format", FORMATS)
def test_awkward_names_stay_text_and_clashes_are_resolved(tmp_path, format):
    classes = ("z<b>&amp;", "no", "a: b, [c]", "安全帽", "010", "never used")
    [image] = load(voc(tmp_path / "data", a=[("cat", 8, 6, 40 + n, 30) for n in range(5)])).splits["all"]
    names = ("x/a.jpg", "y/a.jpg", "y/A.png", "classes.jpg", "a_2.jpg", "b & c.jpg")
    images = [replace(image, path=photo(tmp_path / name), labels=np.arange(1, 6)) for name in names]
    losses = write_dataset(format, tmp_path / "out", classes, {"all": iter(images)})
    dataset = load(tmp_path / "out")
    assert (dataset.classes, list(dataset.splits)) == (classes, ["all"])
    assert sorted(i.path.read_bytes() for i in dataset.splits["all"]) == sorted(i.path.read_bytes() for i in images)
    assert all(image.labels.tolist() == [1, 2, 3, 4, 5] for image in dataset.splits["all"])
    assert "taken" in losses[0]


def test_flags_are_kept_where_they_can_be_and_named_where_not(tmp_path, capsys):
    objects = [(*CAT, {"difficult": 1, "area": 9}), (*DOG, {"iscrowd": 1})]
    coco(tmp_path / "data/a.json", {"a.jpg": objects, "b.jpg": objects[1:]}, {"cat": 3, "dog": 8})
    for name in "ab":
        photo(tmp_path / f"data/{name}.jpg")
    for format in ("coco", "voc"):
        image = load(converted(tmp_path / "data", format, tmp_path / format)).splits["all"][0]
        assert (image.difficult.tolist(), image.crowd.tolist()) == ([True, False], [False, True])
    official = COCO(tmp_path / "coco/annotations/instances_all.json")
    assert (official.getCatIds(), official.getImgIds(), official.anns[1]["area"]) == ([3, 8], [10, 11], 9)
    capsys.readouterr()
    assert read(converted(tmp_path / "data", "yolo", tmp_path / "yolo")) == {"all": {"a": [CAT]}}
    said = capsys.readouterr().out
    assert all(word in said for word in ("difficult flag of 1", "2 crowd regions", "mask areas", "category ids"))


def test_nothing_is_overwritten_or_left_half_written(tmp_path):
    data = voc(tmp_path / "data", a=[CAT], b=[CAT])
    put(tmp_path / "out/notes.txt", "mine")
    converted(data, "voc", tmp_path / "out")
    before = snapshot(tmp_path)
    for output, cause in ((tmp_path / "out", "never overwritten"), (data / "yolo", "inside the data set")):
        with pytest.raises(UserError, match=cause):
            converted(data, "yolo", output)
    first, second = load(data).splits["all"]
    with pytest.raises(UserError, match=r"gone\.jpg"):
        write_dataset("voc", tmp_path / "new", ["cat"], {"all": [first, replace(second, path=data / "gone.jpg")]})
    assert snapshot(tmp_path) == before and not (tmp_path / "new").exists()


def test_check_reports_everything_at_once(tmp_path, capsys):
    hard = element(*DOG, extra="<difficult>1</difficult>")
    data = voc(
        tmp_path / "data",
        {"train": "ab", "val": "c"},
        a=[CAT, ("cat", 1, 1, 9, 9), hard],
        b=[CAT],
        c=[CAT, ("cat", 5, 5, 5, 5)],
    )
    shutil.copy(data / "JPEGImages/a.jpg", data / "JPEGImages/c.jpg")
    assert check.run(check.Settings(data_path=data, output_dir=tmp_path / "sheet")) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert all(text in said for text in ("cat 3 in 2 1 in 1", "difficult 1 0", "c.xml: cat (5, 5, 5, 5)", "both train"))
    with Image.open(tmp_path / "sheet/samples.jpg") as sheet:
        assert sheet.width > 3 * sheet.height  # three pictures in a row

    voc(data, d=[("Cat", *CAT[1:])])
    put(data / "JPEGImages/b.jpg", "<html>")
    assert check.run(check.Settings(data_path=data)) == 1
    said = capsys.readouterr().out
    assert "b.jpg: is not an image" in said and "differ only in case" in said


def test_demo_data_is_seeded_and_varied(tmp_path):
    for name in "ab":
        write_demo_data(tmp_path / name, train=6, val=2, size=64)
    first, second = load(tmp_path / "a"), load(tmp_path / "b")
    train = first.splits["train"]
    assert train.fingerprint() == second.splits["train"].fingerprint()
    assert (len(train), len(first.splits["val"]), first.notes()) == (6, 2, [])
    assert {label for image in train for label in image.labels} == {1, 2, 3}
    assert len(np.unique(train.sizes, axis=0)) > 1


def test_the_data_commands_do_not_import_torch(pytestconfig):
    code = "import sys; from faster_rcnn.commands import check, convert, download, split; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=pytestconfig.rootpath).strip() == b"False"


@pytest.mark.parametrize("photos", ["a b", "train/a test/b", "trainval/a", "test/a"])
def test_what_is_written_has_the_files_and_keys_that_other_tools_need(tmp_path, photos):
    data = beside(tmp_path / "data", *photos.split())
    config = yaml.safe_load((converted(data, "yolo", tmp_path / "yolo") / "data.yaml").read_text())
    assert config["val"] == config["train"] != "images/test"
    lists = (converted(data, "voc", tmp_path / "voc") / "ImageSets/Main").iterdir()
    assert sorted(stem for path in lists for stem in path.read_text().split()) == [one[-1] for one in photos.split()]
    assert read(tmp_path / "voc") == read(data) and read(data).items() <= read(tmp_path / "yolo").items()


def test_converted_data_without_splits_can_be_split(tmp_path):
    out = converted(beside(tmp_path / "data", *"abcd"), "voc", tmp_path / "voc")
    split.run(split.Settings(data_path=out))
    assert {name: len(images) for name, images in read(out).items()} == {"train": 2, "val": 2}


@pytest.mark.parametrize("name", ["a: b", "#1", "background"])
def test_names_that_a_label_map_cannot_hold_go_into_datumaros_own_file(tmp_path, name):
    out = converted(beside(tmp_path / "data", "a", objects=[(name, *CAT[1:]), CAT]), "voc", tmp_path / "voc")
    assert json.loads((out / "dataset_meta.json").read_text()) == {"labels": [name, "cat"]}
    assert load(out).classes == (name, "cat") and not (out / "labelmap.txt").exists()


@pytest.mark.posix
def test_check_ends_quietly_when_its_reader_has_gone(tmp_path):
    command = [sys.executable, "-m", "faster_rcnn", "check", "--data-path", beside(tmp_path, "a", "b")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        job.stdout.close()
        assert (job.stderr.read(), job.wait()) == (b"", 141)
