import json

import numpy as np
import pytest
from data_samples import CAT, DOG, element, load, photo, put, read, refusal, voc, xml

from data_utils.classes import VOC_CLASSES, read_classes
from data_utils.errors import UserError
from data_utils.images.decoding import load_image
from data_utils.io.files import MAX_ANNOTATION_BYTES

ONE_CAT = {"all": {"a": [CAT]}}


@pytest.mark.parametrize(
    ("annotation", "image"),
    [
        ("Annotations/a.xml", "JPEGImages/a.jpg"),
        ("Annotations/a.xml", "images/a.png"),  # Label Studio
        ("a.xml", "a.JPG"),  # labelImg
        ("annotations/a.xml", "a.jpg"),  # RectLabel
        ("images/annotations/a.xml", "images/a.jpg"),
        ("Annotations/day 1/a.xml", "JPEGImages/day 1/a.jpg"),  # CVAT
        ("my boxes/A.XML", "my photos/a.webp"),
        ("a.jpg.xml", "a.jpg"),
        ("unzipped/export/Annotations/a.xml", "unzipped/export/JPEGImages/a.jpg"),
    ],
)
def test_layouts(tmp_path, annotation, image):
    put(tmp_path / annotation, xml(CAT, filename="stale.jpg"))
    photo(tmp_path / image)
    for litter in ("__MACOSX/a.xml", "._a.xml", "._a.jpg", ".DS_Store", ".ipynb_checkpoints/a.xml"):
        put(tmp_path / litter, b"\0\5\26\7")
    assert read(tmp_path) == ONE_CAT


@pytest.mark.parametrize("below", ["", "VOCdevkit", "VOCdevkit/VOC2012", "VOCdevkit/VOC2012/Annotations"])
def test_every_level_of_a_devkit_gives_the_twenty_classes(tmp_path, below):
    voc(tmp_path / "VOCdevkit/VOC2007", c=[DOG])
    year = voc(tmp_path / "VOCdevkit/VOC2012", {"train": "a", "val": "b"}, a=[CAT], b=[])
    photo(year / "SegmentationClass/a.png")
    assert read(tmp_path / below) == {"train": {"a": [CAT]}, "val": {"b": []}}
    assert load(tmp_path / below).classes == VOC_CLASSES


def test_07_and_12_trainval_to_07_test(tmp_path):
    voc(tmp_path / "VOC2007", {"trainval": "a", "test": "b"}, a=[CAT], b=[DOG])
    voc(tmp_path / "VOC2012", {"trainval": "c", "test": "xyz"}, c=[CAT], x=[DOG])
    photo(tmp_path / "VOC2012/JPEGImages/y.jpg")
    both = read(tmp_path, ["trainval", "test"], year=("2007", "2012"))
    assert both == {"trainval": {"a": [CAT], "c": [CAT]}, "test": {"b": [DOG]}}
    assert "2007, 2012" in refusal(tmp_path, year=("2010",))


@pytest.mark.parametrize(
    "text",
    ["a \r\n\r\nb c", "\ufeffa.jpg\nb c.jpg\n", "a  1\nb c -1\n", "C:\\x\\JPEGImages\\a.jpg\n./b c.xml", 'a\na\n"b c"'],
)
def test_lists_as_people_write_them(tmp_path, text):
    voc(tmp_path, a=[CAT], **{"b c": [DOG]})
    put(tmp_path / "ImageSets/Main/Validation.txt", text)
    assert read(tmp_path, ["val"]) == {"val": {"a": [CAT], "b c": [DOG]}}
    assert len(load(tmp_path, ["val"]).splits["val"]) == 2


def test_vott_lists_never_put_an_image_on_both_sides(tmp_path):
    lists = {"cat_train": ["a.jpg 1", "b.jpg 1"], "cat_val": ["c.jpg 1"], "dog_val": ["b.jpg 1"], "dog": ["b.jpg 1"]}
    voc(tmp_path, lists, a=[CAT], b=[CAT, DOG], c=[CAT])
    assert {split: list(images) for split, images in read(tmp_path).items()} == {"train": ["a"], "val": ["c", "b"]}


def test_cvat_label_map_orders_the_classes(tmp_path):
    voc(tmp_path, {"default": "a"}, a=[CAT])
    put(tmp_path / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ndog:1,2,3::\ncat:4,5,6::\n")
    assert (load(tmp_path).classes, read(tmp_path)) == (("dog", "cat"), ONE_CAT)


def test_split_folders_may_reuse_names(tmp_path):
    for folder, box in (("train", CAT), ("valid", DOG)):
        put(tmp_path / folder / "1_jpg.rf.ab.xml", xml(box))
        photo(tmp_path / folder / "1_jpg.rf.ab.jpg")
    assert read(tmp_path) == {"train": {"1_jpg.rf.ab": [CAT]}, "val": {"1_jpg.rf.ab": [DOG]}}
    assert "train, val" in refusal(tmp_path, ["test"])


def test_a_folder_of_trains_is_not_a_split(tmp_path):
    for folder in ("train", "bus"):
        put(tmp_path / folder / f"{folder}.xml", xml(CAT))
        photo(tmp_path / folder / f"{folder}.jpg")
    assert list(read(tmp_path)) == ["all"]


def test_filename_is_a_fallback_that_takes_no_other_files_image(tmp_path):
    voc(tmp_path, b=[DOG])
    photo(tmp_path / "JPEGImages/a.jpg")
    put(tmp_path / "Annotations/renamed.xml", xml(CAT, filename="D:\\photos\\a.jpg"))
    assert read(tmp_path) == {"all": {"a": [CAT], "b": [DOG]}}
    put(tmp_path / "Annotations/copy.xml", xml(CAT, filename="b.jpg"))
    assert "copy.xml: its image is missing" in refusal(tmp_path)


def test_two_images_with_one_stem(tmp_path):
    voc(tmp_path, a=[CAT])
    photo(tmp_path / "JPEGImages/a.png")
    assert "could belong to" in refusal(tmp_path)
    put(tmp_path / "Annotations/a.xml", xml(CAT, filename="a.png"))
    assert [image.path.name for image in load(tmp_path).splits["all"]] == ["a.png"]


def test_a_folder_of_data_sets_is_refused(tmp_path):
    for name in ("pets", "cars"):
        voc(tmp_path / name, {"train": "a"}, a=[CAT])
    assert str(tmp_path / "pets") in refusal(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        xml(element(*CAT, extra=element("head", 1, 1, 3, 3).replace("object", "part"))).encode(),
        xml(("\n cat ", "8.0", " 6", "4e1", "30")).encode("utf-8-sig"),
        xml(CAT, size=("", "0")).encode("utf-16"),
        xml(("c<!-- sure? -->at", *CAT[1:])).replace("<annotation", '<annotation xmlns="urn:x"').encode(),
        ('\n<?xml version="1.0" encoding="GBK"?>' + xml(CAT, filename="猫.jpg")).encode("gbk"),
    ],
)
def test_xml_as_tools_save_it(tmp_path, content):
    put(voc(tmp_path, a=[]) / "Annotations/a.xml", content)
    assert read(tmp_path) == ONE_CAT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (xml(CAT)[:70], "cut off"),
        ("", "cut off"),
        (xml(("cat", 1, "inf", 5, 5)), "<ymin> is 'inf'"),
        (xml(("cat", "1,5", 1, 5, 5)), "with a point"),
        (xml(("cat", 1, 1, "", 5)), "<xmax> is missing"),
        (xml((" ", 1, 1, 5, 5)), "<name> is missing"),
        (xml(("cat", 0.1, 0.2, 0.5, 0.9)), "fractions"),
        (xml(f"<objects>{element(*CAT)}</objects>"), "not in <object>"),
        ("<doc/>", "not a VOC annotation"),
        ("<annotation>" + "<a>" * 5000 + "</a>" * 5000 + "</annotation>", "not valid XML"),
    ],
    ids=range(10),
)
def test_bad_xml_is_named_with_its_cause(tmp_path, content, cause):
    put(voc(tmp_path, a=[]) / "Annotations/a.xml", content)
    message = refusal(tmp_path)
    assert "a.xml" in message and cause in message


def test_entities_are_not_resolved(tmp_path):
    private = put(tmp_path / "private.txt", "do-not-show")
    declaration = f'<!DOCTYPE annotation [<!ENTITY e SYSTEM "{private.as_uri()}">]>'
    put(voc(tmp_path / "data", a=[]) / "Annotations/a.xml", declaration + xml(("&e;", *CAT[1:])))
    message = refusal(tmp_path / "data")
    assert "entities" in message and "do-not-show" not in message


def test_an_annotation_past_the_limit_is_refused(tmp_path):
    with (voc(tmp_path, a=[]) / "Annotations/a.xml").open("wb") as file:
        file.truncate(MAX_ANNOTATION_BYTES + 1)
    assert "over the limit" in refusal(tmp_path)


def test_bad_files_are_listed_together_and_can_be_skipped(tmp_path):
    voc(tmp_path, {"train": "abcdef", "val": "g"}, a=[CAT], b=[CAT], c=[CAT], d=[CAT], e=[CAT], g=[CAT])
    put(tmp_path / "Annotations/b.xml", "<annotation>")
    put(tmp_path / "JPEGImages/c.jpg", (tmp_path / "JPEGImages/c.jpg").read_bytes()[:1500])
    (tmp_path / "JPEGImages/d.jpg").unlink()
    (tmp_path / "Annotations/e.xml").unlink()
    message = refusal(tmp_path)
    assert all(word in message for word in ("5 files", "b.xml", "c.jpg", "d.xml", "e.jpg", "line 6: 'f'"))
    dataset = load(tmp_path, ["train"], skip_bad_files=True)
    assert (len(dataset.splits["train"]), dataset.skipped) == (1, 5)
    assert read(tmp_path, ["val"]) == {"val": {"g": [CAT]}}


def test_repairs_and_background(tmp_path):
    boxless, empty = "<object><name>cat</name><polygon/></object>", ("cat", 7, 7, 7, 20)
    repaired = [("cat", 40, 30, 8, 6), ("dog", -5, 10, 99, 70), empty, boxless]
    voc(tmp_path, a=repaired, b=[], c=[empty], d=[boxless], e=[("cat", 100, 100, 120, 120)])
    photo(tmp_path / "JPEGImages/f.jpg")
    assert read(tmp_path) == {"all": {"a": [CAT, ("dog", 0, 10, 80, 60)], "b": []}}
    assert list(read(tmp_path, unlabelled_as_background=True)["all"]) == ["a", "b", "f"]
    notes = "\n".join(load(tmp_path).notes())
    assert "3 files: left out, since an object" in notes and "1 file: left out, having no annotation" in notes


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_on_the_stored_pixels_turn_with_them(tmp_path, orientation, suffix):
    inside = np.asarray(load_image(photo(tmp_path / f"a.{suffix}")))[6:30, 8:40]
    photo(tmp_path / f"a.{suffix}", orientation=orientation)
    put(tmp_path / "a.xml", xml(CAT))
    [image] = load(tmp_path).splits["all"]
    crop = np.asarray(load_image(image.path).crop(tuple(image.boxes[0])))
    assert (image.width, image.height) == (60, 80)
    assert sorted(crop.reshape(-1, 3).tolist()) == sorted(inside.reshape(-1, 3).tolist())
    put(tmp_path / "a.xml", xml(CAT, size=(60, 80)))
    assert read(tmp_path) == ONE_CAT


def test_two_spellings_stop_until_a_list_settles_them(tmp_path):
    data = voc(tmp_path / "data", a=[CAT, ("cat", 1, 1, 9, 9)], b=[("Cat", *CAT[1:])])
    message = refusal(data)
    assert "'cat': 2 boxes" in message and "'Cat': 1 box" in message and "b.xml" in message
    merged = load(data, classes=put(tmp_path / "one.json", '{"CAT": 2, "dog": 1}'))
    assert [image.labels.tolist() for image in merged.splits["all"]] == [[2, 2], [2]]
    apart = load(data, names=["Cat", "cat"])
    assert [image.labels.tolist() for image in apart.splits["all"]] == [[2, 2], [1]]
    assert "'cat': 2 boxes" in refusal(data, names=["dog"])


def test_classes_do_not_depend_on_the_split(tmp_path):
    voc(tmp_path, {"train": "a", "val": "b"}, a=[CAT], b=[DOG])
    assert load(tmp_path, ["train"]).classes == load(tmp_path, ["val"]).classes == ("cat", "dog")


@pytest.mark.parametrize(
    "value", [["b", " a"], {"a": 7, "b": 3}, {"__background__": 0, "b": "1", "a": "2"}, {"10": "a", "9": "b"}]
)
def test_class_files(tmp_path, value):
    assert read_classes(put(tmp_path / "c.json", json.dumps(value), "utf-8-sig")) == ("b", "a")


@pytest.mark.parametrize(
    "text", ['{"a": 1, "a": 2}', '{"a": 1, "b": 1}', "[]", "[1]", '"a"', "{a: 1}", "[" * 10**5], ids=range(7)
)
def test_bad_class_files(tmp_path, text):
    with pytest.raises(UserError, match=r"c\.json"):
        read_classes(put(tmp_path / "c.json", text))


def test_the_voc_class_file_is_the_built_in_list(pytestconfig):
    assert read_classes(pytestconfig.rootpath / "pascal_voc_classes.json") == VOC_CLASSES
