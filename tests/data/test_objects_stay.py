"""A labelled object never becomes background and never moves, and saying a thing twice is no error."""

import json

import numpy as np
import pytest
from data_samples import (
    CAT,
    DOG,
    YOLO_BOX,
    beside,
    coco,
    load,
    notes,
    numbered,
    photo,
    put,
    read,
    refusal,
    scene,
    stems,
    xml,
    yolo,
)
from PIL import Image
from pycocotools import mask

from data_utils.images.decoding import load_image
from train_utils.dataset import target_of

CAT_IN_PERCENT = {"x": 10, "y": 10, "width": 40, "height": 40, "rectanglelabels": ["cat"]}
DOG_IN_PERCENT = {"x": 25, "y": 25, "width": 50, "height": 50, "rectanglelabels": ["dog"]}


def cat_mask():
    pixels = np.zeros((60, 80), np.uint8)
    pixels[6:30, 8:40] = 1
    return pixels


COMPRESSED = {"size": [60, 80], "counts": mask.encode(np.asfortranarray(cat_mask()))["counts"].decode()}
UNCOMPRESSED = {"size": [60, 80], "counts": [486, *[24, 36] * 31, 24, 2430]}


@pytest.mark.parametrize(
    ("more", "is_trained_on"),
    [
        ({"iscrowd": 1, "segmentation": UNCOMPRESSED, "attributes": {"occluded": False}}, True),
        ({"iscrowd": 1, "segmentation": UNCOMPRESSED}, False),
        ({"iscrowd": 1, "attributes": {"occluded": False}}, False),
        ({"iscrowd": 0, "ignore": 1}, False),
        ({"bbox": [], "segmentation": COMPRESSED}, True),
        ({"bbox": [0, 0, 0, 0], "segmentation": UNCOMPRESSED}, True),
    ],
)
def test_coco_masks_are_objects_and_only_crowds_are_not_trained_on(tmp_path, more, is_trained_on):
    coco(photo(tmp_path / "a.jpg").with_name("x.json"), {"a.jpg": [DOG, (*CAT, more)]})
    assert read(tmp_path) == {"all": {"a": [DOG, CAT]}}
    assert len(target_of(load(tmp_path).splits["all"][0])["labels"]) == 1 + is_trained_on


def studio(root, *results, **data):
    for name in "ab":
        photo(root / f"{name}.jpg")
    sized = [{"original_width": 80, "original_height": 60} | result for result in results]
    return put(root / "x.json", json.dumps([{"id": 7, "data": data, "annotations": [{"result": sized}]}])).parent


def brush_stroke(pixels):
    """Label Studio's encoding, with a repeated run for each stretch of equal values."""
    values = np.repeat(pixels.ravel() * 255, 4)
    bits = f"{len(values):032b}{7:05b}" + f"{15:04b}" * 4
    for run in np.split(values, np.flatnonzero(np.diff(values)) + 1):
        bits += f"100{len(run) - 1:016b}{run[0]:08b}"
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


@pytest.mark.parametrize(
    "value",
    [
        {
            "closed": True,
            "vertices": [{"x": 10, "y": 10}, {"x": 50, "y": 20}, {"x": 30, "y": 50}],
            "vectorlabels": ["cat"],
        },
        {"format": "rle", "rle": brush_stroke(cat_mask()), "brushlabels": ["cat"]},
    ],
    ids=["vector", "brush"],
)
def test_label_studios_vectors_and_brush_strokes_are_objects(tmp_path, value):
    assert read(studio(tmp_path, {"value": value}, image="a.jpg")) == {"all": {"a": [CAT]}}


@pytest.mark.parametrize(
    ("data", "places", "expected"),
    [
        ({"l": "a.jpg", "r": "b.jpg"}, [{"to_name": "r"}, {"to_name": "l"}], {"a": [DOG], "b": [CAT]}),
        ({"all": ["a.jpg", "b.jpg"]}, [{"to_name": "x", "item_index": n} for n in (0, 1)], {"a": [CAT], "b": [DOG]}),
        ({"all": ["a.jpg", "b.jpg"]}, [{"to_name": "all", "item_index": 1}] * 2, {"a": [], "b": [CAT, DOG]}),
        ({"thumbnail": "a.jpg", "photo": "b.jpg"}, [{"to_name": "photo"}] * 2, {"b": [CAT, DOG]}),
    ],
)
def test_a_region_lies_on_its_own_image_of_a_task(tmp_path, data, places, expected):
    results = [place | {"value": value} for place, value in zip(places, (CAT_IN_PERCENT, DOG_IN_PERCENT), strict=True)]
    assert read(studio(tmp_path, *results, **data)) == {"all": expected}


def test_a_region_on_none_of_a_tasks_images_is_refused(tmp_path):
    root = studio(tmp_path, {"to_name": "left", "value": CAT_IN_PERCENT}, one="a.jpg", two="b.jpg")
    assert "task 7 has several images" in refusal(root)


CVAT = '<annotations><image name="a.jpg"><box label="dog" xtl="1" ytl="1" xbr="9" ybr="9"/>{}</image></annotations>'


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.xml", CVAT.format('<spline label="cat"/>'), "<spline> of a.jpg: this kind of shape is not known"),
        ("a.xml", xml(DOG, "<object><name>cat</name><bbox><x>1</x></bbox></object>"), "<bbox> is not a known shape"),
        ("a.json", {"shapes": [{"label": "cat", "shape_type": "star", "points": [[9, 9], [12, 9]]}]}, "'star'"),
        (
            "x.json",
            [{"data": {"i": "a.jpg"}, "annotations": [{"result": [{"value": {"bitmasklabels": ["cat"]}}]}]}],
            "bitmasklabels, is not known",
        ),
    ],
    ids=["cvat", "voc", "labelme", "label studio"],
)
def test_a_shape_that_is_not_known_is_refused(tmp_path, name, content, cause):
    photo(tmp_path / "a.jpg")
    put(tmp_path / name, content if isinstance(content, str) else json.dumps(content))
    assert cause in refusal(tmp_path)


def test_an_image_is_left_out_if_a_point_is_all_that_marks_its_class(tmp_path):
    point = "<object><name>{}</name><point><x>9</x><y>9</y></point></object>".format
    for stem, name in zip("abc", ("cat", "dog", "eye"), strict=True):
        beside(tmp_path, stem, objects=[CAT, point(name)])
    assert stems(beside(tmp_path, "d", objects=[DOG])) == {"all": "a c d"}


@pytest.mark.parametrize(
    "table",
    [
        "filename,width,height,class,xmin,ymin,w,h\na.jpg,80,60,cat,8,6,32,24",
        "filename,w,h,class,xmin,ymin,width,height\na.jpg,80,60,cat,8,6,32,24",
        "filename,class,xmin,ymin,width,height,width,height\na.jpg,cat,8,6,32,24,80,60",
        "filename,width,height,class,left,top,box_w,box_h\na.jpg,80,60,cat,8,6,32,24",
        "filename,img_width,img_height,class,x1,y1,width,height\na.jpg,80,60,cat,8,6,32,24",
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,32,24,cat,8,6,40,30",
        'filename,class,xmin,ymin,xmax,ymax,note\na.jpg,cat,8,6,40,30,"two, or\nthree"',
        'filename,class,xmin,ymin,xmax,ymax,note\na.jpg,cat,8,6,40,30,5" wide, "grey" and small',
    ],
)
def test_a_tables_sizes_and_notes_do_not_move_its_boxes(tmp_path, table):
    photo(put(tmp_path / "x.csv", table).with_name("a.jpg"))
    assert read(tmp_path) == {"all": {"a": [CAT]}}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('file,class,x1,y1,x2,y2,note\na.jpg,cat,8,6,40,30,"blurry\na.jpg,dog,20,15,60,45,', "in line 2 is not closed"),
        ('file,class,x1,y1,x2,y2,note\na.jpg,cat,8,6,40,30,"\na.jpg,dog,20,15,60,45,5"', "in line 2 is not closed"),
        ("file,class,x1,y1,x2,y2\na.jpg,cat,8,5,6,5,40,30", "more than 6 columns"),
        ("file,width,height,class,xmin,ymin,dx,dy\na.jpg,80,60,cat,8,6,32,24", "of the whole image"),
    ],
)
def test_a_table_that_would_lose_or_move_a_box_is_refused(tmp_path, table, cause):
    photo(put(tmp_path / "x.csv", table).with_name("a.jpg"))
    assert cause in refusal(tmp_path)


def test_a_split_column_tells_namesakes_apart_and_never_parts_an_images_boxes(tmp_path):
    rows = "filename,split,class,xmin,ymin,xmax,ymax\n1.jpg,train,cat,8,6,40,30\n1.jpg,val,dog,20,15,60,45"
    for name in ("two/train/1.jpg", "two/val/1.jpg", "one/1.jpg"):
        photo(tmp_path / name)
    assert read(put(tmp_path / "two/x.csv", rows).parent) == {"train": {"1": [CAT]}, "val": {"1": [DOG]}}
    assert read(put(tmp_path / "one/x.csv", rows).parent)["val"] == {"1": [CAT, DOG]}


def stating(root, size, **boxes):
    """Photos of 80 x 60, whose annotations state another size."""
    for stem, box in boxes.items():
        photo(root / f"{stem}.jpg")
        put(root / f"{stem}.xml", xml(("cat", *box), size=size))
    return root


def test_boxes_follow_images_that_were_resized_in_any_split(tmp_path):
    halved = stating(tmp_path / "halved", (160, 120), **{"train/a": (40, 30, 120, 90), "val/b": (16, 12, 80, 60)})
    assert read(halved, ["val"]) == {"val": {"b": [CAT]}} and "2 files: boxes scaled" in notes(halved)
    doubled = stating(tmp_path / "doubled", (40, 30), **dict.fromkeys(numbered("p", 10), (4, 3, 20, 15)))
    assert list(read(doubled)["all"].values()) == [[CAT]] * 10


@pytest.mark.parametrize(
    ("size", "boxes"),
    [((40, 30), [CAT, DOG]), ((160, 120), [CAT] * 10), ((500, 500), [CAT]), ((81, 61), [CAT]), ((60, 80), [DOG])],
)
def test_a_stated_size_that_is_merely_wrong_moves_nothing(tmp_path, size, boxes):
    stating(tmp_path, size, **{f"p{number}": box[1:] for number, box in enumerate(boxes)})
    assert [own[0][1:] for own in read(tmp_path)["all"].values()] == [box[1:] for box in boxes]


@pytest.mark.parametrize(
    ("size", "box", "cause"),
    [((160, 120), CAT[1:], "its boxes fit both"), ((200, 200), (20, 20, 150, 150), "stretched, cropped or turned")],
)
def test_a_size_that_can_be_read_two_ways_is_refused(tmp_path, size, box, cause):
    assert cause in refusal(stating(tmp_path, size, a=box))


def test_a_resized_photo_that_was_labelled_on_its_side_is_scaled_and_turned(tmp_path):
    photo(tmp_path / "a.jpg", orientation=6)
    put(tmp_path / "a.xml", xml(("cat", 40, 30, 120, 90), size=(160, 120)))
    assert read(tmp_path) == {"all": {"a": [("cat", 15, 20, 45, 60)]}}


def test_repeated_boxes_count_once(tmp_path):
    put(yolo(tmp_path, "a", line=f"0 {YOLO_BOX}\n1 {YOLO_BOX}\n0 {YOLO_BOX}") / "classes.txt", "cat\ndog")
    assert read(tmp_path) == {"all": {"a": [CAT, ("dog", *CAT[1:])]}} and "counted once" in notes(tmp_path)


@pytest.mark.parametrize("spare", ["a - Copy.xml", "a (1).xml", "a.jpg.xml", "labels_old/a.xml", "Annotations/a.xml"])
def test_a_spare_file_is_harmless_unless_it_has_other_boxes(tmp_path, spare):
    put(beside(tmp_path, "a", objects=[CAT, DOG]) / spare, xml(DOG, CAT))
    assert sorted(read(tmp_path)["all"]["a"]) == [CAT, DOG] and stems(tmp_path) == {"all": "a"}
    put(tmp_path / spare, xml(DOG))
    assert spare in refusal(tmp_path)


def test_a_second_file_for_many_images_is_harmless_unless_it_has_other_boxes(tmp_path):
    photo(tmp_path / "train/a.jpg")
    coco(tmp_path / "train/_annotations.coco.json", {"a.jpg": [CAT, DOG]})
    coco(tmp_path / "train/_train_anno.json", {"a.jpg": [DOG, CAT]}, {"dog": 5, "cat": 6})
    assert read(tmp_path) == {"train": {"a": [CAT, DOG]}}
    coco(tmp_path / "train/_train_anno.json", {"a.jpg": [DOG]})
    assert "with other boxes" in refusal(tmp_path)


@pytest.mark.parametrize("labels", ["annotations/all.json", "train_labels/a.xml"])
def test_of_namesakes_the_one_in_an_image_folder_is_the_photo(tmp_path, labels):
    meant = photo(tmp_path / "train_images/a.jpg")
    photo(tmp_path / "train_masks/a.jpg")
    put(tmp_path / labels, xml(CAT)) if "xml" in labels else coco(tmp_path / labels, {"a.jpg": [CAT]})
    assert [image.path for images in load(tmp_path).splits.values() for image in images] == [meant]


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_a_fourth_band_is_dropped_but_a_drawing_keeps_its_background(tmp_path, suffix):
    colours, path = np.asarray(scene("a")), tmp_path / f"a.{suffix}"
    for band in (np.asarray(scene("infrared"))[..., 0], 255 * cat_mask(), 0 * cat_mask()):
        Image.fromarray(np.dstack([colours, band])).save(path)
        assert np.array_equal(load_image(path), colours)
    Image.fromarray(np.dstack([0 * colours, 255 * cat_mask()])).save(path)
    assert np.array_equal(np.asarray(load_image(path))[..., 0], 255 - 255 * cat_mask())
