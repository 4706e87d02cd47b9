"""Photos that EXIF turns: which way they were labelled."""

import numpy as np
import pytest
from data_samples import CAT, coco, load, notes, photo, put, read, xml

from data_utils.images.decoding import load_image

LOW = ("cat", 8, 50, 40, 78)  # fits only the upright 60 x 80
WIDE = ("cat", 50, 6, 78, 30)  # fits only the stored 80 x 60


def labelled(root, name, orientation, box=CAT, size=(80, 60)):
    photo(root / f"{name}.png", orientation=orientation)
    put(root / f"{name}.xml", xml(box, size=size))


@pytest.mark.parametrize("orientation", [2, 3, 4])
def test_a_photo_that_cannot_tell_follows_the_others_in_any_split(tmp_path, orientation):
    inside = np.asarray(load_image(photo(tmp_path / "val/a.png")))[6:30, 8:40]
    labelled(tmp_path, "val/a", orientation)
    assert read(tmp_path)["val"]["a"] == [CAT] and "nothing shows which way" in notes(tmp_path)
    labelled(tmp_path, "train/b", 6, size=(60, 80))
    assert read(tmp_path)["val"]["a"] == [CAT] and not notes(tmp_path)
    labelled(tmp_path, "train/b", 6)
    [image] = load(tmp_path, ["val"]).splits["val"]
    crop = np.asarray(load_image(image.path).crop(tuple(image.boxes[0])))
    assert sorted(crop.reshape(-1, 3).tolist()) == sorted(inside.reshape(-1, 3).tolist())


def test_without_stated_sizes_the_boxes_tell(tmp_path):
    for name in "ab":
        photo(tmp_path / f"{name}.jpg", orientation=6)
    for box, expected in ((LOW, CAT), (WIDE, ("cat", 30, 8, 54, 40))):
        put(tmp_path / "x.csv", "a.jpg,8,6,40,30,cat\nb.jpg,{1},{2},{3},{4},{0}".format(*box))
        assert read(tmp_path)["all"]["a"] == [expected]


def test_boxes_give_away_a_tool_that_states_the_stored_size_and_draws_upright(tmp_path):
    labelled(tmp_path, "a", 6)
    labelled(tmp_path, "b", 8, LOW)
    assert read(tmp_path) == {"all": {"a": [CAT], "b": [LOW]}}


def test_label_studios_coco_export(tmp_path):
    """It scales rectangles by the upright size, and polygons by the stored one, which it also states."""
    images = [
        {"id": 10 + n, "file_name": photo(tmp_path / f"{n}.jpg", orientation=6).name, "width": 80, "height": 60}
        for n in (0, 1)
    ]
    objects = {"0.jpg": [CAT], "1.jpg": [(*CAT, {"segmentation": [[1]]})]}
    coco(tmp_path / "result.json", objects, images=images, info={"contributor": "Label Studio"})
    assert read(tmp_path) == {"all": {"0": [CAT], "1": [("cat", 6, 8, 30, 40)]}} and not notes(tmp_path)


def test_one_box_past_the_edge_turns_nothing(tmp_path):
    labelled(tmp_path, "a", 6, size=(60, 80))
    labelled(tmp_path, "b", 6, WIDE, size=(60, 80))
    assert read(tmp_path) == {"all": {"a": [CAT], "b": [("cat", 50, 6, 60, 30)]}}
