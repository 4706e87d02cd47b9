"""No leak and no false alarm: scenes in a new split, copies across given ones, and several data sets as one."""

import re
import shutil
from itertools import combinations

import numpy as np
import pytest
from data_samples import CAT, DOG, beside, coco, contents, notes, numbered, photo, put, read, scene, stems, xml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from data_utils import splitting
from data_utils.dataset import load_for_training, load_to_resume
from data_utils.provenance import DataRecord
from data_utils.reader import Reader
from data_utils.settings import DataSettings
from faster_rcnn.commands import split


def training(root, seed=0):
    return load_for_training(DataSettings(data_path=root), seed)[0]


def sides(root, seed=0):
    return (set(images) for images in contents(training(root, seed)).values())


def save(root, stem, picture, *objects):
    put(root / f"{stem}.xml", xml(*objects, size=picture.size))
    picture.save(root / f"{stem}.png")


def film(root, clip, frames, name="cat", stem="{}_{}".format):
    """A camera that pans."""
    view = scene(clip, (160 + 2 * frames, 120))
    for frame in range(frames):
        save(root, stem(clip, frame), view.crop((2 * frame, 0, 2 * frame + 160, 120)), (name, frame, 9, frame + 30, 40))


@pytest.mark.parametrize("seed", range(4))
def test_each_video_lies_on_one_side(tmp_path, seed):
    for clip in "abcde":
        film(tmp_path, clip, 12)
    train, val = ({stem[0] for stem in side} for side in sides(tmp_path, seed))
    assert len(val) == 1 and not train & val


@pytest.mark.parametrize("stem", ["frame{1}".format, lambda _, frame: f"{frame * 7919 % 100:02}x{frame}"])
def test_a_single_video_is_cut_into_long_stretches_whatever_its_names(tmp_path, stem):
    film(tmp_path, "road", 100, stem=stem)
    for seed in range(4):
        train, val = ({int(re.search(r"\d+$", one)[0]) for one in side} for side in sides(tmp_path, seed))
        assert 10 <= len(val) <= 35 and sum(bool({n - 1, n + 1} & train) for n in val) <= len(val) / 4


def test_a_class_with_one_video_is_still_trained_on(tmp_path):
    for name in ("ant", "bee", "cow"):
        film(tmp_path, name, 30, name)
    for seed in range(4):
        assert {stem[:3] for stem in next(sides(tmp_path, seed))} == {"ant", "bee", "cow"}


def test_a_handheld_burst_stays_together(tmp_path):
    for burst in range(20):
        view = scene(burst, (200, 150))
        for shot, (x, y) in enumerate(((0, 0), (22, 9), (5, 20))):
            save(tmp_path, f"IMG_{3 * burst + shot}", view.crop((x, y, x + 170, y + 125)), ("cat", x, y, 90, 90))
    train, val = ({int(stem[4:]) // 3 for stem in side} for side in sides(tmp_path))
    assert val and not train & val


@pytest.mark.parametrize("names", [numbered("leaf_rot_", 100), numbered("a_crop_", 20) + numbered("b_noise_", 20)])
def test_ordinary_names_are_no_copies(tmp_path, names):
    for stem in names:
        beside(tmp_path / "one", stem, objects=[(stem[0], *CAT[1:])])
    train, val = sides(tmp_path / "one")
    assert 0.1 <= len(val) / len(names) <= 0.35 and {stem[0] for stem in train} == {stem[0] for stem in names}
    beside(tmp_path / "two", *(f"{'val' if n % 5 == 0 else 'train'}/{stem}" for n, stem in enumerate(names)))
    assert not training(tmp_path / "two").problems


@pytest.mark.parametrize(("photos", "rate", "expected"), [(10, 0.5, 5), (11, 0.5, 5), (30, 0.1, 3), (2, 0.1, 1)])
def test_split_gives_exactly_its_share(tmp_path, photos, rate, expected):
    for seed in range(4):
        data = beside(tmp_path / str(seed), *numbered("p", photos))
        split.run(split.Settings(data_path=data, val_rate=rate, seed=seed))
        assert [len(images) for images in read(data).values()] == [photos - expected, expected]


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 9), max_size=7), st.integers(0, 30))
def test_scenes_come_as_close_to_a_share_as_any_choice_of_them(sizes, total):
    scenes = [splitting.Scene([None] * size, 0, {1}, None) for size in sizes]
    chosen = splitting._closest_to(total, scenes)
    best = min(abs(sum(some) - total) for count in range(len(sizes) + 1) for some in combinations(sizes, count))
    assert len(set(chosen)) == len(chosen) and abs(sum(len(one.samples) for one in chosen) - total) == best


def test_a_copy_that_was_labelled_again_or_is_named_as_one_is_left_out(tmp_path):
    beside(tmp_path, *numbered("train/p", 8), "val/a", "val/b", "train/b_rot15")
    save(tmp_path, "train/again", scene("a", (160, 120)), ("cat", 20, 9, 84, 63), DOG)
    scene("p00").resize((60, 45)).save(put(tmp_path / "test/unlabelled.png", ""))
    assert next(sides(tmp_path)) == set(numbered("p", 8, 1))


def test_lookalikes_with_other_boxes_or_other_backgrounds_are_no_copies(tmp_path):
    for number, stem in enumerate(("train/p", "train/q", "train/r", "val/s")):
        board, spot = scene("board", (320, 240)), (20 + 40 * number, 50, 25 + 40 * number, 55)
        ImageDraw.Draw(board).ellipse(spot, "black")
        save(tmp_path, stem, board, ("hole", *spot))
        portrait = scene(stem).point(lambda level: level // 2)
        portrait.paste("white", CAT[1:])
        save(tmp_path, f"{stem}2", portrait, CAT)
    save(tmp_path, "train/clean", scene("board", (320, 240)))
    assert not training(tmp_path).notes()


def test_roboflows_namesakes_are_trained_on_and_named(tmp_path):
    dataset = training(beside(tmp_path, "train/1_jpg.rf.0a", "train/2_jpg.rf.0b", "valid/1_jpg.rf.0c"))
    assert len(dataset.splits["train"]) == 2 and "1 file: trained on, but Roboflow" in dataset.notes()[0]


@pytest.mark.parametrize(
    "folders", [("pregnancy_test", "syringe"), ("toy_train", "pregnancy_test", "bus"), ("train", "t_test", "bus")]
)
def test_class_folders_and_their_label_files_are_no_splits(tmp_path, folders):
    assert list(stems(beside(tmp_path / "a", *(f"{name}/{name}" for name in folders)))) == ["all"]
    for name in folders[-2:]:
        coco(tmp_path / f"b/{name}.json", {photo(tmp_path / f"b/{name}1.jpg").name: [CAT]})
    assert list(stems(tmp_path / "b")) == ["all"] and "is not taken for a split" in notes(tmp_path / "a")


def test_label_files_that_are_given_by_name_keep_their_splits(tmp_path):
    paths = [
        coco(tmp_path / f"pets_{s}.json", {photo(tmp_path / f"{s[1]}.jpg").name: [CAT]}) for s in ("train", "test")
    ]
    assert stems(tuple(paths), ["train", "test"]) == stems(tmp_path) == {"train": "r", "test": "e"}


@pytest.mark.parametrize("held_out", ["val", "test"])
def test_corrected_labels_reach_a_held_out_image_which_stays_held_out(tmp_path, held_out):
    paths = beside(tmp_path / "d", "train/a", f"{held_out}/b"), beside(tmp_path / "fixed", "b", "c", objects=[DOG])
    assert read(paths) == {"train": {"a": [CAT], "c": [DOG]}, held_out: {"b": [DOG]}}
    assert "d never labels dog" in notes(paths) and "fixed never labels cat" in notes(paths)


def test_a_merged_run_resumes_after_its_folders_are_renamed(tmp_path):
    old = beside(tmp_path / "a", *numbered("p", 10)), beside(tmp_path / "b", "p00", *numbered("q", 10), objects=[DOG])
    record = DataRecord.of(*load_for_training(DataSettings(data_path=old), 0))
    new = DataSettings(data_path=(old[0].rename(tmp_path / "x"), old[1].rename(tmp_path / "y")))
    assert DataRecord.of(load_to_resume(new, ["cat", "dog"], record), record.split) == record


def test_a_run_goes_on_with_the_copies_and_the_repeated_boxes_that_it_began_with(tmp_path):
    beside(tmp_path, *numbered("train/p", 8), "val/a", objects=[CAT, CAT])
    shutil.copy(tmp_path / "val/a.xml", tmp_path / "train/again.xml")
    Image.open(tmp_path / "val/a.jpg").save(tmp_path / "train/again.jpg", quality=50)
    reader = Reader(data := DataSettings(data_path=tmp_path))
    reader.keeps_repeated_boxes = True
    record = DataRecord.of(reader.load(), None)
    assert np.array_equal(load_to_resume(data, ["cat"], record).splits["train"].object_counts, [2] * 9)
    assert np.array_equal(training(tmp_path).splits["train"].object_counts, [1] * 8)
