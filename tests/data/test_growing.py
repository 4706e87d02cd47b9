"""Several data sets as one, --only and --rename."""

import pytest
from data_samples import CAT, DOG, beside, coco, load, notes, photo, put, read, refusal, stems, voc, yolo

from faster_rcnn.cli import main

KITTEN = ("Kitten", *CAT[1:])


def test_data_sets_of_any_format_become_one_with_classes_matched_by_name(tmp_path):
    old = voc(tmp_path / "old", {"train": "a", "val": "b", "test": "c"}, a=[CAT], b=[DOG], c=[CAT])
    new = put(yolo(tmp_path / "new", "images/d", line="1 0.3 0.3 0.4 0.4") / "classes.txt", "fox\ncat").parent
    third = coco(photo(tmp_path / "third/a.jpg").with_name("val.json"), {"a.jpg": [DOG]}, {"dog": 1})
    expected = {"train": {"a": [CAT], "d": [CAT]}, "val": {"b": [DOG], "a": [DOG]}, "test": {"c": [CAT]}}
    assert read((old, new, third, old)) == expected and "new has no validation split" in notes((old, new))
    assert stems((new, old), ["trainval"]) == {"trainval": "d a b"}
    assert (
        main(
            ["convert", "--data-path", *map(str, (old, new, third)), "--to", "coco", "--output-dir", f"{tmp_path}/out"]
        )
        == 0
    )
    assert read(tmp_path / "out") == expected | {"val": {"b": [DOG], "a_2": [DOG]}}


def test_data_sets_without_splits_stay_so(tmp_path):
    paths = beside(tmp_path / "a/data", "x"), beside(tmp_path / "b/data", "y")
    put(paths[1] / "z.xml", "")
    photo(paths[1] / "z.jpg")
    assert stems(paths, skip_bad_files=True) == {"all": "x y"} and "data-2/z.xml" in refusal(paths)


@pytest.mark.parametrize(
    ("options", "classes", "expected"),
    [
        ({"only": ("DOG",)}, ("dog",), {"a": [DOG], "b": []}),
        ({"rename": ("kitten=cat",)}, ("cat", "dog"), {"a": [CAT, DOG], "b": [CAT]}),
        ({"rename": ("Kitten = cat",), "only": ("cat",)}, ("cat",), {"a": [CAT], "b": [CAT]}),
        ({"rename": ("cat=dog", "dog=cat"), "only": ("dog",)}, ("dog",), {"a": [("dog", *CAT[1:])], "b": []}),
        ({"names": ["dog", "cat", "fox"], "only": ("cat", "fox")}, ("cat", "fox"), {"a": [CAT], "b": []}),
    ],
)
def test_only_and_rename(tmp_path, options, classes, expected):
    voc(tmp_path, a=[CAT, DOG], b=[KITTEN])
    assert (load(tmp_path, **options).classes, read(tmp_path, **options)) == (classes, {"all": expected})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"only": ("cats",)}, "--only cats: the data has no such class. It has: cat, dog"),
        ({"rename": ("cats=dog",)}, "--rename cats"),
        ({"rename": ("cat",)}, "takes OLD=NEW"),
        ({"rename": ("cat=a", "cat=b")}, "two names"),
        ({"rename": ("cat=pet",), "only": ("cat",)}, "--only takes the new names"),
    ],
)
def test_a_misspelt_class_is_refused(tmp_path, options, cause):
    assert cause in refusal(voc(tmp_path, a=[CAT, DOG]), **options)


def test_corrected_labels_replace_the_earlier_ones_and_folders_keep_their_splits(tmp_path):
    paths = (
        beside(tmp_path / "train", "a", "b"),
        beside(tmp_path / "fixed", "b", objects=[DOG]),
        beside(tmp_path / "test", "c"),
    )
    assert read(paths) == {"train": {"a": [CAT], "b": [DOG]}, "test": {"c": [CAT]}} and "train/b.jpg" in notes(paths)
