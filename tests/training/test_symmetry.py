"""Vertical flips and quarter turns are added only where they change neither the look of a class nor its label."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from toy_data import load, write_toy_data

import faster_rcnn
from faster_rcnn.auto.symmetry import free_augmentations, largest_shift
from my_dataset import VOCDataSet


class Quadrants(nn.Module):
    """In place of a pretrained network: the mean colour of each quarter of a crop."""

    def forward(self, x):
        return {"0": nn.functional.adaptive_avg_pool2d(x, 2).flatten(1)[..., None, None]}


def data_of(folder, size, paint):
    """Each image has one object, on a background whose quarters differ at random."""
    random = np.random.default_rng(0)
    folder.mkdir()
    for number in range(40):
        pixels = np.array(Image.fromarray(random.integers(0, 120, (2, 2, 3), np.uint8)).resize((60, 60), 0))
        paint(pixels, number % 2)
        Image.fromarray(pixels).crop((0, 0, *size)).save(folder / f"{number}.png")
        box = "<bndbox><xmin>10</xmin><ymin>10</ymin><xmax>50</xmax><ymax>50</ymax></bndbox>"
        (folder / f"{number}.xml").write_text(
            f"<annotation><object><name>{number % 2}</name>{box}</object></annotation>"
        )
    return VOCDataSet(folder, txt_name="all").images


def cells(pixels, label):
    pixels[:] = pixels[0, 0]
    pixels[20:40, 20:40, label] = 255


def arrows(pixels, label):
    pixels[30 * label : 30 * label + 30] += 100


@pytest.mark.parametrize(
    ("paint", "size", "free"),
    [(cells, (60, 60), ("vflip", "rot90")), (cells, (100, 60), ("vflip",)), (arrows, (60, 60), ())],
)
def test_only_images_that_look_the_same_upside_down_are_flipped(tmp_path, paint, size, free):
    model = faster_rcnn.create_model("mobilenet_v2_fpn", 3)
    model.backbone.body = Quadrants()
    assert free_augmentations(model, data_of(tmp_path / "data", size, paint)) == free


def test_a_small_mark_that_decides_the_class_counts():
    """It is a hundredth of the classes' spread, and all of their distance."""
    mark = torch.eye(100)[0]
    up, down = torch.randn(5000, 100) + mark / 2, torch.randn(5000, 100) - mark / 2
    assert largest_shift([up], [up - mark]) < 0.015 < 0.1 < largest_shift([up, down], [up - mark, down + mark])


@pytest.mark.parametrize(("flags", "added"), [({}, ["vflip"]), ({"augment": ["hflip", "zoom"]}, [])])
def test_a_run_records_them_unless_the_flag_is_given(tmp_path, monkeypatch, flags, added):
    monkeypatch.setattr("faster_rcnn.auto.choices.free_augmentations", lambda *_: ("vflip",))
    torch.save(faster_rcnn.create_model("mobilenet_v2_fpn", 3).backbone.body.state_dict(), tmp_path / "imagenet.pth")
    options = {"init": tmp_path / "imagenet.pth", "min_size": 64, "epochs": 1, "output_dir": tmp_path / "run"}
    run = faster_rcnn.train(data_path=write_toy_data(tmp_path / "data", train=4, val=1), **options, **flags)
    assert load(run.last)["recipe"]["augment"] == ["hflip", "zoom", *added]
