import re
import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from data_samples import (
    CAT,
    SIZE,
    YOLO_BOX,
    beside,
    coco,
    contents,
    numbered,
    photo,
    put,
    read,
    scene,
    snapshot,
    stems,
    voc,
    xml,
)
from PIL import Image, ImageEnhance, ImageOps

from data_utils import duplicates, thumbnails
from data_utils.dataset import load_for_scoring, load_for_training, load_to_resume
from data_utils.errors import UserError
from data_utils.provenance import DataRecord
from data_utils.reader import Reader
from data_utils.settings import DataSettings
from faster_rcnn.commands import check, split

TEN = {stem: [CAT] for stem in "abcdefghij"}


def sides(root, seed=0, earlier=None, **options):
    dataset, record = load_for_training(DataSettings(data_path=root, **options), seed, earlier)
    return {side: "".join(images) for side, images in contents(dataset).items()}, record


def record_of(root, seed=0):
    return DataRecord.of(*load_for_training(DataSettings(data_path=root), seed))


def val_of(root, *arguments):
    return set(sides(root, *arguments)[1]["val"])


def test_a_made_split_is_seeded_recorded_and_writes_nothing(tmp_path):
    data = beside(tmp_path / "data", *numbered("p", 100))
    before, record = snapshot(data), record_of(data)
    assert 10 <= len(record.split["val"]) == 100 - len(record.split["train"]) <= 30
    assert val_of(data) == set(record.split["val"]) != val_of(data, 1)
    assert snapshot(data) == before

    moved = DataSettings(data_path=beside(data.rename(tmp_path / "moved"), "new"))
    assert DataRecord.of(load_to_resume(moved, ["cat"], record), record.split) == record
    for side in ("train", "val"):
        (moved.data_path / record.split[side][0]).unlink()
    with pytest.raises(UserError, match=record.split["val"][0]):
        load_to_resume(moved, ["cat"], record)
    rest = load_to_resume(replace(moved, skip_bad_files=True), ["cat"], record).splits
    assert [image.path.name for image in rest["val"]] == record.split["val"][1:]
    assert [image.path.name for image in rest["train"]][1:] == record.split["train"][1:]  # epochs keep their length


def test_a_photo_keeps_its_side_when_the_data_grows(tmp_path):
    before = val_of(beside(tmp_path, *numbered("p", 40)))
    beside(tmp_path, *numbered("a", 30), *numbered("z", 30))
    for stem in numbered("p", 40):
        scene(stem).resize((40, 30)).save(tmp_path / f"a-{stem}.jpg")
        put(tmp_path / f"a-{stem}.xml", xml(("cat", 4, 3, 20, 15), size=(40, 30)))
    assert {name for name in val_of(tmp_path) if name[0] == "p"} == before


def test_a_run_that_builds_on_another_keeps_its_sides_under_any_seed_and_name(tmp_path):
    first = record_of(beside(tmp_path / "old", *numbered("p", 40)))
    shutil.copytree(tmp_path / "old", beside(tmp_path / "new", *numbered("fresh/q", 20)) / "old")
    assert {name[4:] for name in val_of(tmp_path / "new", 7, first) if "old/" in name} == set(first.split["val"])
    assert val_of(tmp_path / "old", 7, replace(first, image_hashes=None)) == set(first.split["val"])


def test_a_recorded_split_applies_only_to_its_own_images(tmp_path):
    record = record_of(beside(tmp_path / "a", *numbered("p", 20)))

    def scored(name, record=record):
        return load_for_scoring(Reader(DataSettings(data_path=tmp_path / name)), "val", record, same_place=False)

    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for known in (record, replace(record, image_hashes=None)):
        assert [image.path.name for image in scored("b", known).splits["val"]] == record.split["val"]
    for stem in numbered("p", 20):
        scene(f"other {stem}").save(tmp_path / f"b/{stem}.jpg")
    for known in (record, replace(record, image_hashes=None)):
        with pytest.raises(UserError, match="not the images from which the run made its own"):
            scored("b", known)
    put(tmp_path / "a/val.txt", "\n".join(record.split["train"][:3]))
    assert len(scored("a").splits["val"]) == 3 and "trained on 3 of the scored images" in scored("a").remarks[-1]


COPIES = {
    "identical": lambda image: image,
    "resized": lambda image: image.resize((131, 70)),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "grey": lambda image: image.convert("L"),
    "flipped": ImageOps.mirror,
    "turned": lambda image: image.transpose(Image.Transpose.ROTATE_90),
}


@pytest.mark.parametrize("change", COPIES)
def test_copies_stay_on_one_side_and_are_not_trained_on_across_given_splits(tmp_path, change):
    beside(tmp_path, *numbered("one/", 30), *numbered("two/x", 30))
    for stem in numbered("", 30):
        mask = Image.new("RGB", SIZE)
        mask.paste("white", CAT[1:])
        box = COPIES[change](mask).convert("L").point(lambda level: 255 * (level > 127)).getbbox()
        (copy := COPIES[change](scene(stem))).save(tmp_path / f"two/x{stem}.jpg", quality=50)
        put(tmp_path / f"two/x{stem}.xml", xml(("cat", *box), size=copy.size))
    train, val = ({name[-6:] for name in names} for names in sides(tmp_path)[1].values())
    assert val and not train & val
    (tmp_path / "one").rename(tmp_path / "train")
    (tmp_path / "two").rename(tmp_path / "val")
    dataset, _ = load_for_training(DataSettings(data_path=beside(tmp_path, "train/other")), 0)
    assert list(contents(dataset)["train"]) == ["other"] and "30 files: left out" in "".join(dataset.notes())


@pytest.mark.parametrize(
    "name", ["{}_jpg.rf.{}a0b", "{}_aug{}", "aug_{1}_{0}", "{} - Copy ({})", "{}_rot90_{}_jpg.rf.0a", "{}.crop{}"]
)
def test_copies_are_known_by_their_names(tmp_path, name):
    beside(tmp_path, *(name.format(stem, copy) for stem in numbered("p", 20) for copy in range(3)))
    train, val = (set(re.findall(r"p\d\d", names)) for names in sides(tmp_path)[0].values())
    assert val and not train & val


def test_copies_are_found_among_more_images_than_are_compared_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(thumbnails, "LEAF", 16)
    beside(tmp_path, *numbered("one/", 80), *numbered("two/x", 80))
    for stem in numbered("", 80):
        scene(stem).resize((64, 48)).save(tmp_path / f"two/x{stem}.jpg")
        put(tmp_path / f"two/x{stem}.xml", xml(CAT, size=(64, 48)))
    train, val = ({name[-6:] for name in names} for names in sides(tmp_path)[1].values())
    assert val and not train & val


def test_textures_under_the_same_light_are_no_copies(tmp_path):
    beside(tmp_path, *numbered("train/p", 3), *numbered("val/q", 3), *numbered("train/r", 10))
    random, (width, height) = np.random.default_rng(0), scene("").size
    for path in sorted(tmp_path.glob("*/[pq]*.jpg")):
        pixels = np.linspace(60, 200, width) + random.normal(0, 20, (height, width))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    assert "copy" not in "".join(load_for_training(DataSettings(data_path=tmp_path), 0)[0].notes())


@pytest.mark.parametrize(("side", "moves"), [(40, True), (3, True), (3, False)])
def test_photos_of_one_fixed_scene_can_be_split(tmp_path, side, moves):
    random = np.random.default_rng(0)
    for stem in numbered("p", 60):
        x, y = random.integers(0, 200, 2).tolist() if moves else (50, 50)
        pixels = np.asarray(scene("yard", (320, 240))) + random.normal(0, 2, (240, 320, 3))
        pixels[y : y + side, x : x + side] = 255
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(tmp_path / f"{stem}.jpg")
        put(tmp_path / f"{stem}.xml", xml(("cat", x, y, x + side, y + side), size=(320, 240)))
    reader = Reader(DataSettings(data_path=tmp_path))
    images = reader.decode(reader.listing.samples)
    assert len(set(duplicates.copy_groups(list(images), list(images.values())))) >= 55


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("pets_train", "pets_test"),
        ("train_pets", "test_pets"),
        ("TrainImages", "TestImages"),
        ("photos", "test-dev"),
        ("photos", "hold_out"),
        ("train", "test_night"),
        ("training/train", "training/test"),
        ("day 1", "images/Test 2"),
        ("训练集", "测试集"),
    ],
)
def test_a_test_folder_under_any_usual_name(tmp_path, train, test):
    beside(tmp_path, *(f"{train}/{stem}" for stem in "abcd"), f"{test}/e")
    assert stems(tmp_path)["test"] == "e" and sorted("".join(sides(tmp_path)[0].values())) == list("abcd")


@pytest.mark.parametrize("folder", ["test_tubes", "contest", "train_station"])
def test_a_class_is_no_split(tmp_path, folder):
    assert list(stems(beside(tmp_path, "flasks/a", f"{folder}/b"))) == ["all"]


def test_test_images_are_taken_out_of_training(tmp_path):
    beside(tmp_path, "train/a", "train/b", "train/c", "valid/d", "test/b", "test/c")
    (tmp_path / "test/c.xml").unlink()
    assert sides(tmp_path)[0] == {"train": "a", "val": "d"}


def test_a_run_of_the_first_release_resumes_with_the_test_images_that_it_began_with(tmp_path):
    record = record_of(beside(tmp_path, "train/a", "train/b", "valid/d"))
    settings = DataSettings(data_path=beside(tmp_path, "test/b"))
    assert len(load_to_resume(settings, ["cat"], replace(record, image_hashes=None)).splits["train"]) == 2


@pytest.mark.parametrize(
    ("labelled", "bare", "broken", "starts"),
    [
        ("a b c", "valid/new", "", True),
        ("a", "", "", False),
        ("test/a test/b", "", "", False),
        ("train/a val/b test/c", "", "test/c", True),
        ("train/a val/b test/c", "", "val/b", False),
        ("val/b", "train/a", "", False),
    ],
)
def test_check_says_whether_train_will_start(tmp_path, labelled, bare, broken, starts):
    beside(tmp_path, *labelled.split())
    for stem in bare.split():
        photo(tmp_path / f"{stem}.jpg")
    for stem in broken.split():
        put(tmp_path / f"{stem}.xml", "<annotation>")
    assert check.run(check.Settings(data_path=tmp_path)) == (0 if starts else 1)
    with nullcontext() if starts else pytest.raises(UserError):
        sides(tmp_path)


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
    assert (list(splits), sum(map(len, splits.values())), splits["train"] | splits["val"]) == (
        ["train", "val"],
        10,
        TEN,
    )
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="never overwritten"):
        split.run(split.Settings(data_path=tmp_path, seed=1))
    assert snapshot(tmp_path) == before


def test_split_leaves_a_test_list_out(tmp_path):
    split.run(split.Settings(data_path=voc(tmp_path, {"test": "ab"}, **TEN)))
    splits = read(tmp_path)
    assert sorted([*splits["train"], *splits["val"]]) == list("cdefghij") and list(splits["test"]) == ["a", "b"]


@pytest.mark.parametrize("rate", [0, 1, 20, float("nan")])
def test_val_rate_is_a_share(rate):
    with pytest.raises(UserError, match="--val-rate"):
        split.Settings(val_rate=rate)


def test_copies_are_known_by_their_names_in_a_file_for_many_images(tmp_path):
    names = [f"{stem}_jpg.rf.{copy}a.jpg" for stem in numbered("p", 20) for copy in range(3)]
    coco(tmp_path / "labels - Copy.json", {photo(tmp_path / name).name: [CAT] for name in names})
    train, val = (set(re.findall(r"p\d\d", names)) for names in sides(tmp_path)[0].values())
    assert len(val) > 1 and not train & val


@pytest.mark.parametrize(
    "files",
    [
        {"TrainAnnotations.csv": "a.jpg,8,6,40,30,cat", "holdout.csv": "b.jpg,8,6,40,30,cat"},
        {"x.csv": "file,x1,y1,x2,y2,class,split\na.jpg,8,6,40,30,cat,TRAIN\nb.jpg,8,6,40,30,cat,test"},
        {"x.csv": "a.jpg,8,6,40,30,cat\nb.jpg,8,6,40,30,cat", "splits/train_files.txt": "a", "splits/test.txt": "b"},
    ],
)
def test_a_test_split_in_a_files_name_a_column_or_a_list(tmp_path, files):
    for name, text in files.items():
        put(tmp_path / name, text)
    for stem in "ab":
        photo(tmp_path / f"{stem}.jpg")
    assert stems(tmp_path) == {"train": "a", "test": "b"}


def test_a_recorded_split_is_found_again_under_other_names(tmp_path):
    record = record_of(beside(tmp_path / "a", *numbered("p", 20)))
    reader = Reader(DataSettings(data_path=(beside(tmp_path / "b", "q"), tmp_path / "a")))
    assert [image.path.name for image in load_for_scoring(reader, "val", record, False).splits["val"]] == record.split[
        "val"
    ]
