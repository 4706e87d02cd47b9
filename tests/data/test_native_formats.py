"""The labelling tools' own files."""

import json

import pytest
from data_samples import CAT, DOG, coco, element, load, notes, photo, put, read, refusal, stems, xml

PEN = ("pen", 35, 10, 45, 50)  # a box of 40 x 10 around (40, 30), turned by a quarter
CAT_IN_PERCENT = {"x": 10, "y": 10, "width": 40, "height": 40}
HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


def objects_in(root, name, content):
    photo(root / "a.jpg")
    put(root / name, content if isinstance(content, str | bytes) else json.dumps(content))
    [images] = read(root).values()
    return images["a"]


def labelme(*shapes):
    return {
        "shapes": [
            {"label": name, "shape_type": kind, "points": points, **dict(*more)} for name, kind, points, *more in shapes
        ]
    }


def cvat(shapes, name="a.jpg"):
    return f'<annotations><image id="0" name="{name}" width="80" height="60">{shapes}</image></annotations>'


def task(*values, image="/data/upload/1/0a1b2c3d-a.jpg", **annotation):
    results = [
        {"id": value.pop("id", None), "original_width": 80, "original_height": 60, "value": value} for value in values
    ]
    return {"id": 1, "annotations": [{"result": results, **annotation}], "data": {"photo": image}}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", labelme(("cat", "rectangle", [[40, 30], [8, 6]]), ("eye", "point", [[9, 9]])), [CAT]),
        (
            "a.json",
            labelme(("cat", None, [[8, 20], [30, 6], [40, 30]]), ("_background_", None, [[1, 1], [5, 5]])),
            [CAT],
        ),
        ("a.json", labelme(("ball", "circle", [[20, 20], [23, 24]])), [("ball", 15, 15, 25, 25)]),
        ("a.json", labelme(("cat", "mask", [[8, 6], [39, 29]])), [CAT]),
        ("a.json", labelme(("pen", "rotation", [[45, 10], [45, 50], [35, 50], [35, 10]], {"direction": 1.57})), [PEN]),
        (
            "a.json",
            labelme(*(("cat", "polygon", p, {"group_id": 0}) for p in ([[8, 6], [9, 9]], [[30, 9], [40, 30]]))),
            [CAT],
        ),
        (
            "a.json",
            labelme(*(("cat", "rectangle", [[8, 6], [right, 30]], {"group_id": 1}) for right in (40, 50))),
            [CAT, ("cat", 8, 6, 50, 30)],
        ),
        ("a.json", labelme(), []),
        ("annotations.xml", cvat('<tag label="day"/><box label="cat" xtl="8" ytl="6" xbr="40" ybr="30"/>'), [CAT]),
        ("annotations.xml", cvat('<box label="pen" xtl="20" ytl="25" xbr="60" ybr="35" rotation="90"/>'), [PEN]),
        ("annotations.xml", cvat('<ellipse label="pen" cx="40" cy="30" rx="20" ry="5" rotation="270"/>'), [PEN]),
        ("annotations.xml", cvat('<polygon label="cat" points="8,20;30,6;40,30"/>', "a"), [CAT]),
        ("annotations.xml", cvat('<mask label="cat" rle="1" left="8" top="6" width="32" height="24"/>'), [CAT]),
        ("annotations.xml", cvat(""), []),
        ("x.json", [task(CAT_IN_PERCENT | {"rectanglelabels": ["cat"]}, {"choices": ["day"]})], [CAT]),
        ("x.json", [task(CAT_IN_PERCENT | {"id": "r"}, CAT_IN_PERCENT | {"id": "r", "labels": ["cat"]})], [CAT]),
        (
            "x.json",
            [
                task(
                    {"x": 56.25, "y": 50 / 3, "width": 50, "height": 50 / 3, "rotation": 90, "rectanglelabels": ["pen"]}
                )
            ],
            [PEN],
        ),
        ("x.json", [task({"x": 30, "y": 30, "radiusX": 20, "radiusY": 20, "ellipselabels": ["cat"]})], [CAT]),
        (
            "x.json",
            [
                task(
                    {"points": [[10, 10], [50, 20], [30, 50]], "polygonlabels": ["cat"]},
                    image="/data/local-files/?d=x%5Ca.jpg",
                )
            ],
            [CAT],
        ),
        (
            "x.json",
            [{"image": "s3://b/a.jpg", "annotation_id": 1, "label": [CAT_IN_PERCENT | {"rectanglelabels": ["cat"]}]}],
            [CAT],
        ),
        ("train.json", [task()], []),
        (
            "x.json",
            [
                {
                    "image": "a.jpg",
                    "annotations": [{"label": "cat", "coordinates": {"x": 24, "y": 18, "width": 32, "height": 24}}],
                }
            ],
            [CAT],
        ),
        ("a.json", [{"imagefilename": "a.jpg", "annotation": []}], []),
        ("x.csv", HEADER + "a.jpg,80,60,cat,8,6,40,30\n\na.jpg,80,60,dog,20,15,60,45", [CAT, DOG]),
        (
            "x.csv",
            "\ufeffMy labels\r\n\r\nYMax;X Max;Label;y_min;xmin;Image\r\n30,0;40;cat;6;8;a.jpg\r\n;;;;;\r\n",
            [CAT],
        ),
        ("x.tsv", "\tfilename\tclass\txmin\txmax\tymin\tymax\n0\ta.jpg\tcat\t8\t40\t6\t30", [CAT]),
        ("x.csv", "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ncat,8,6,32,24,a.jpg", [CAT]),
        ("x.csv", '/content/a.jpg, 8, 6, 40, 30, "cat"', [CAT]),
        ("x.csv", "a.jpg,,,,,", []),
        ("x.csv", "image;xmin;ymin;width;height;label\n./a.jpg;8;6;32;24.0;cat", [CAT]),
        ("a.json", [{"image": "before renaming.jpg", "annotations": []}], []),
        (
            "a.xml",
            xml(
                element(
                    "pen",
                    20,
                    25,
                    60,
                    35,
                    "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>",
                )
            ),
            [PEN],
        ),
        (
            "a.xml",
            xml(
                "<object><name>pen</name><robndbox><cx>40</cx><cy>30</cy><w>40</w><h>10</h><angle>1.5707963268</angle></robndbox></object>"
            ),
            [PEN],
        ),
        (
            "a.xml",
            xml("<object><name>cat</name><polygon><x1>8</x1><y1>30</y1><x2>40</x2><y2>6</y2></polygon></object>"),
            [CAT],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_shapes_become_the_box_around_them(tmp_path, name, content, expected):
    assert objects_in(tmp_path, name, content) == expected
    assert set(load(tmp_path).classes) == {one[0] for one in expected}


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"attributes": {"rotation": 90.0}}, PEN),
        ({"attributes": {"rotation": "left"}}, ("pen", 20, 25, 60, 35)),
        ({"attributes": {"rotation": 90.0}, "segmentation": {"counts": [1]}}, ("pen", 20, 25, 60, 35)),
        ({"bbox": [], "segmentation": [[35, 10, 45, 10, 40, 50]]}, PEN),
    ],
)
def test_coco_shapes(tmp_path, more, expected):
    coco(photo(tmp_path / "a.jpg").with_name("x.json"), {"a.jpg": [("pen", 20, 25, 60, 35, more)]}, {"pen": 1})
    assert read(tmp_path) == {"all": {"a": [expected]}}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", labelme(("cat", "rectangle", [[8, "x"], [40, 30]])), "shape 1: a point's y is 'x'"),
        ("a.json", '{"shapes": [{"label": "cat", "poi', "is cut off"),
        ("x.xml", cvat('<box label="cat" xtl="8" ytl="6" xbr="40"/>'), "ybr is missing"),
        ("x.xml", cvat("")[:-9], "is cut off"),
        ("x.json", [task(CAT_IN_PERCENT | {"rectanglelabels": ["cat", "dog"]})], "can have only one"),
        ("x.json", [task(CAT_IN_PERCENT | {"rectanglelabels": []})], "its label is missing"),
        ("x.json", [{"image": "a.jpg", "annotations": [{"label": "cat", "coordinates": {"x": 1}}]}], "y is missing"),
        ("x.csv", HEADER + "a.jpg,80,60,cat,8,6,40", "row 2: ymax is missing"),
        ("x.csv", HEADER + "a.jpg,80,6", "row 2: it has only 3 columns"),
        ("x.csv", HEADER + 'a.jpg,80,60,cat,8,6,"1,040",30', "decimals or thousands"),
        ("x.csv", "a.jpg;8;6;1.040;30;cat", "decimals or thousands"),
        ("x.csv", HEADER + "a.jpg,80,60,cat,0.1,0.1,0.5,0.5", "fractions"),
        ("x.csv", HEADER + "b.jpg,80,60,cat,8,6,40,30", "its image b.jpg is missing"),
        ("x.csv", (HEADER + "a.jpg,80,60,cat,8,6,40,30").encode("utf-16"), "not UTF-8"),
        ("x.csv", "file,x,y,w,h,class\na.jpg,8,6,32,24,cat", "The formats that are read: VOC XML; COCO JSON"),
        ("via.json", {"a.jpg123": {"regions": []}}, "Label Studio JSON; CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_bad_files_are_named_with_their_cause(tmp_path, name, content, cause):
    photo(tmp_path / "a.jpg")
    put(tmp_path / name, content if isinstance(content, str | bytes) else json.dumps(content))
    message = refusal(tmp_path)
    assert name in message and cause in message


def test_label_studio_takes_what_people_submitted(tmp_path):
    cat, dog = (CAT_IN_PERCENT | {"rectanglelabels": [name]} for name in ("cat", "dog"))
    twice = task(dog, image="0a1b2c3d-my_a.jpg", updated_at="2024")
    twice["annotations"] += (
        task(cat, updated_at="2025")["annotations"] + task(updated_at="2026", was_cancelled=True)["annotations"]
    )
    predicted = {"data": {"image": "b.jpg"}, "annotations": [], "predictions": task(dog)["annotations"]}
    put(tmp_path / "export.json", json.dumps([twice, predicted]))
    for name in ("my a", "b"):
        photo(tmp_path / f"{name}.jpg")
    assert read(tmp_path) == {"all": {"my a": [CAT]}} and "1 image with several annotations" in notes(tmp_path)


def test_cvat_subsets_and_tracks(tmp_path):
    box = '<box frame="{}" outside="{}" xtl="8" ytl="6" xbr="40" ybr="30"/>'
    tracks = f'<track label="cat" subset="Train">{box.format(0, 0)}{box.format(1, 1)}</track>'
    tracks += f'<track label="cat" subset="Validation">{box.format(0, 0)}</track>'
    labels = "<labels><label><name>dog</name></label><label><name>cat</name></label></labels>"
    put(tmp_path / "annotations.xml", f"<annotations><meta><project>{labels}</project></meta>{tracks}</annotations>")
    for name in ("Train/frame_000000", "Train/frame_000001", "Validation/frame_000000"):
        photo(tmp_path / f"images/{name}.PNG")
    assert read(tmp_path) == {"train": {"frame_000000": [CAT]}, "val": {"frame_000000": [CAT]}}
    assert (load(tmp_path).classes, load(tmp_path).splits["val"][0].path.parent.name) == (("dog", "cat"), "Validation")


def test_tables_give_splits_and_one_can_be_given_alone(tmp_path):
    for name, images in (("train_labels", "a"), ("test_labels", "b"), ("all", "ab")):
        put(tmp_path / f"data/{name}.csv", HEADER + "".join(f"{i}.jpg,80,60,cat,8,6,40,30\n" for i in images))
    put(tmp_path / "data/predictions.csv", "filename,class,score,xmin,ymin,xmax,ymax\nc.jpg,cat,0.9,1,1,9,9")
    for name in "abc":
        photo(tmp_path / f"images/{name}.jpg")
    assert stems(tmp_path) == {"train": "a", "test": "b"} and stems(tmp_path / "data/all.csv") == {"all": "a b"}


def test_a_path_that_exists_beats_a_namesake(tmp_path):
    meant = photo(tmp_path / "photos/day/a.jpg")
    photo(tmp_path / "labels/previews/a.jpg")
    for written in (meant, "../photos/day/a.jpg"):
        table = put(tmp_path / "labels/x.csv", f"{written},8,6,40,30,cat")
        assert load(table).splits["all"][0].path.resolve() == meant


def test_each_folders_file_labels_that_folders_images(tmp_path):
    for day in ("one", "two"):
        put(tmp_path / day / "labels.csv", "a.jpg,8,6,40,30,cat")
    photo(tmp_path / "one/b.jpg")
    photo(tmp_path / "two/a.jpg")
    assert "one/labels.csv: its image a.jpg is missing" in refusal(tmp_path)
