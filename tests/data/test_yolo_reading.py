import pytest
from data_samples import CAT, YOLO_BOX, load, photo, put, read, refusal

TWO_SPLITS = {"train": {"a": [CAT]}, "val": {"b": [CAT]}}


def labelled(root, *images):
    for image in images:
        photo(root / f"{image}.jpg")
        put(root / f"{image.replace('images', 'labels')}.txt", f"1 {YOLO_BOX}\r\n\r\n", "utf-8-sig")


@pytest.mark.parametrize(
    ("config", "train", "val"),
    [
        ("path: /elsewhere\ntrain: images/train\nval: images/val\ntest:", "images/train", "images/val"),
        ("train: ../train/images\nval: ../valid/images\ntest: ../test/images", "train/images", "valid/images"),
        ("train: [C:\\pets\\images\\day1]\nval: images/day2/", "images/day1", "images/day2"),
        ("train: one.txt\nval: two.txt", "images", "images"),
        ("", "images/train", "images/val"),
    ],
)
def test_data_yaml(tmp_path, config, train, val):
    labelled(tmp_path, f"{train}/a", f"{val}/b")
    put(tmp_path / "one.txt", "./images/a.jpg")
    put(tmp_path / "two.txt", "data/images/b.jpg")
    put(tmp_path / "data.yaml", f"{config}\nnames:\n  1: cat\n  0: no\n")
    assert read(tmp_path) == read(tmp_path / "data.yaml") == TWO_SPLITS
    assert load(tmp_path).classes == ("no", "cat")


def test_cvat_darknet_layout(tmp_path):
    labelled(tmp_path, "obj_train_data/a", "obj_valid_data/b")
    put(tmp_path / "obj.names", "dog\ncat")
    put(tmp_path / "train.txt", "data/obj_train_data/a.jpg")
    put(tmp_path / "valid.txt", "data/obj_valid_data/b.jpg")
    assert read(tmp_path) == TWO_SPLITS


def test_label_studio_layout_where_no_file_means_background(tmp_path):
    labelled(tmp_path, "images/a")
    photo(tmp_path / "images/b.jpg")
    put(tmp_path / "classes.txt", "dog\ncat\n")
    put(tmp_path / "notes.json", '{"categories": [{"id": 0, "name": "dog"}]}')
    assert read(tmp_path) == {"all": {"a": [CAT], "b": []}}


def test_a_split_without_any_label_is_not_background(tmp_path):
    labelled(tmp_path, "images/train/a")
    photo(tmp_path / "images/val/b.jpg")
    put(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [dog, cat]")
    assert "no usable image" in refusal(tmp_path, ["val"])


def test_numbers_need_names(tmp_path):
    labelled(tmp_path / "data", "a")
    assert "--classes" in refusal(tmp_path / "data")
    assert read(tmp_path / "data", classes=put(tmp_path / "c.json", '["dog", "cat"]')) == {"all": {"a": [CAT]}}


def test_own_names_are_matched_to_given_ones_by_name(tmp_path):
    labelled(tmp_path, "a")
    put(tmp_path / "classes.txt", "dog\ncat")
    assert load(tmp_path, names=["cat", "dog"]).splits["all"][0].labels.tolist() == [1]


@pytest.mark.parametrize("line", [f"0.0\t{YOLO_BOX}", f"0 {YOLO_BOX} 0.97", "0 0.1 0.1 0.5 0.2 0.3 0.5"])
def test_scores_and_polygons(tmp_path, line):
    photo(tmp_path / "a.jpg")
    put(tmp_path / "a.txt", line)
    put(tmp_path / "classes.txt", "cat")
    assert read(tmp_path) == {"all": {"a": [CAT]}}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 24 18 32 24", "not a fraction"),
        (f"3 {YOLO_BOX}", "class 3 has no name"),
        (f"cat {YOLO_BOX}", "'cat'"),
        ("0 0,3 0,3 0,4 0,4", "with a point"),
        ("0 0.3 0.3", "3 values"),
    ],
)
def test_bad_lines_are_named(tmp_path, line, cause):
    photo(tmp_path / "a.jpg")
    put(tmp_path / "a.txt", f"0 {YOLO_BOX}\n{line}")
    put(tmp_path / "classes.txt", "cat")
    message = refusal(tmp_path)
    assert "a.txt: line 2" in message and cause in message


@pytest.mark.parametrize(
    "text",
    ["names: [cat", "- cat", "names: [[cat]]", "names: " + "[" * 5000, "train: gone\nnames: [a, b]"],
    ids=range(5),
)
def test_bad_data_yaml(tmp_path, text):
    labelled(tmp_path, "a")
    put(tmp_path / "data.yaml", text)
    assert "data.yaml" in refusal(tmp_path)


def test_images_of_a_skipped_file_are_not_background(tmp_path):
    labelled(tmp_path, "a", "b")
    photo(tmp_path / "b.png")
    put(tmp_path / "classes.txt", "dog\ncat\u200b")
    assert read(tmp_path, skip_bad_files=True) == {"all": {"a": [CAT]}}
