import shutil

import pytest
from data_samples import CAT, YOLO_BOX, coco, contents, photo, put, read, snapshot, voc

from data_utils.dataset import load_for_training
from data_utils.errors import UserError
from data_utils.settings import DataSettings
from faster_rcnn.commands import split

TEN = {stem: [CAT] for stem in "abcdefghij"}


def sides(root, seed=0, recorded=None, **options):
    dataset, record = load_for_training(DataSettings(data_path=root, **options), seed, recorded=recorded)
    return {side: "".join(images) for side, images in contents(dataset).items()}, record


def test_a_made_split_is_seeded_recorded_and_writes_nothing(tmp_path):
    data = voc(tmp_path / "data", **TEN)
    before = snapshot(data)
    made, record = sides(data)
    assert (len(made["train"]), len(made["val"]), set("".join(made.values()))) == (8, 2, set(TEN))
    assert sides(data)[0] == made != sides(data, seed=1)[0]
    assert snapshot(data) == before

    moved = voc(data.rename(tmp_path / "moved"), new=[CAT])
    assert sides(moved, seed=5, recorded=record) == (made, record)
    (moved / record["val"][0]).unlink()
    with pytest.raises(UserError, match=record["val"][0]):
        sides(moved, recorded=record)
    assert sides(moved, recorded=record, skip_bad_files=True)[0]["val"] == made["val"][1:]


def test_identical_images_stay_on_one_side(tmp_path):
    images = voc(tmp_path, **TEN) / "JPEGImages"
    for one, other in ("ab", "cd", "ef", "gh"):
        put(images / f"{other}.jpg", (images / f"{one}.jpg").read_bytes() + b"other bytes, the same pixels")
    for seed in range(10):
        assert sides(tmp_path, seed)[0]["val"] in ("ab", "cd", "ef", "gh", "ij")


def test_test_images_are_never_used_unasked(tmp_path):
    voc(tmp_path, {"train": "abcde", "test": "fghij"}, **TEN)
    assert sorted("".join(sides(tmp_path)[0].values())) == list("abcde")
    assert sides(tmp_path, val_split="test") == ({"train": "abcde", "val": "fghij"}, None)
    with pytest.raises(UserError, match="train, test"):
        sides(tmp_path, val_split="dev")


def test_validation_images_are_taken_out_of_training(tmp_path):
    voc(tmp_path, {"train": "abcd", "val": "de"}, **TEN)
    shutil.copy(tmp_path / "JPEGImages/e.jpg", tmp_path / "JPEGImages/a.jpg")
    assert sides(tmp_path) == ({"train": "bc", "val": "de"}, None)
    assert sides(tmp_path, val_split="train")[0] == {"train": "abcd", "val": "abcd"}


def test_an_image_of_only_crowds_is_not_trained_on_as_background(tmp_path):
    voc(tmp_path, {"train": "abc", "val": "d"}, a=[CAT], b=[CAT], c=[], d=[CAT])
    for stem in "ad":
        path = tmp_path / f"Annotations/{stem}.xml"
        path.write_text(path.read_text().replace("<object>", "<object><iscrowd>1</iscrowd>"))
    assert sides(tmp_path)[0] == {"train": "bc", "val": "d"}


def test_one_image_cannot_be_split(tmp_path):
    with pytest.raises(UserError, match="two different"):
        sides(voc(tmp_path, a=[CAT]))


@pytest.mark.parametrize("format", ["voc", "coco", "yolo"])
def test_split_writes_lists_that_are_read_and_never_overwritten(tmp_path, format):
    if format == "voc":
        voc(tmp_path, **TEN)
    else:
        for stem in TEN:
            photo(tmp_path / f"images/{stem}.jpg")
    if format == "coco":
        coco(tmp_path / "result.json", {f"{stem}.jpg": [CAT] for stem in TEN})
    if format == "yolo":
        put(tmp_path / "data.yaml", "train: images\nval: images\nnames: [cat]")
        for stem in TEN:
            put(tmp_path / f"labels/{stem}.txt", f"0 {YOLO_BOX}")
    split.run(split.Settings(data_path=tmp_path, val_rate=0.3))
    assert (tmp_path / ("ImageSets/Main" if format == "voc" else "") / "val.txt").is_file()
    splits = read(tmp_path)
    assert (list(splits), len(splits["val"]), splits["train"] | splits["val"]) == (["train", "val"], 3, TEN)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="never overwritten"):
        split.run(split.Settings(data_path=tmp_path, seed=1))
    assert snapshot(tmp_path) == before


def test_split_leaves_a_test_list_out(tmp_path):
    split.run(split.Settings(data_path=voc(tmp_path, {"test": "ab"}, **TEN)))
    assert {name: len(images) for name, images in read(tmp_path).items()} == {"train": 4, "val": 4, "test": 2}


@pytest.mark.parametrize("rate", [0, 1, 20, float("nan")])
def test_val_rate_is_a_share(rate):
    with pytest.raises(UserError, match="--val-rate"):
        split.Settings(val_rate=rate)
