import pytest
import torch

from faster_rcnn import create_model
from network_files import AnchorsGenerator, ImageList


def anchors_of(generator, height, width, strides):
    maps = [torch.zeros(2, 1, -(-height // stride), -(-width // stride)) for stride in strides]
    return generator(ImageList(torch.zeros(2, 3, height, width), [(height, width)] * 2), maps)


def test_fifteen_templates_on_one_map():
    generator = AnchorsGenerator(((32, 64, 128, 256, 512),), ((0.5, 1.0, 2.0),))
    first, second = anchors_of(generator, 800, 1216, [32])
    assert first.shape == (14250, 4) and torch.equal(first, second)
    assert first[[0, 4, 5, 14]].tolist() == [
        [-23, -11, 23, 11],
        [-362, -181, 362, 181],
        [-16, -16, 16, 16],
        [-181, -362, 181, 362],
    ]
    assert first[-1].tolist() == [1003, 406, 1365, 1130]


@pytest.mark.parametrize("name", ["resnet50_fpn", "resnet50_fpn_detectron"])
def test_anchors_over_the_pyramid(name):
    model = create_model(name, 81).to("meta")
    batch = torch.zeros(1, 3, 832, 800, device="meta")
    maps = list(model.backbone(batch).values())
    assert maps[0].shape == (1, 256, 208, 200)
    assert len(model.rpn.anchor_generator(ImageList(batch, [(832, 800)]), maps)[0]) == 166_257


def test_detectron_templates_and_true_strides():
    generator = create_model("resnet50_fpn_detectron", 21).rpn.anchor_generator
    anchors = anchors_of(generator, 800, 832, [4, 8, 16, 32, 64])[0]
    assert anchors[:3].tolist() == [[-22, -10, 25, 13], [-14, -14, 17, 17], [-10, -22, 13, 25]]
    # The square of 512 around the cell [0, 0, 63, 63] is [-224, -224, 287, 287], and the last cell is 12 * 64 further.
    assert anchors[-2].tolist() == [544, 544, 1055, 1055]


def test_a_wrong_number_of_levels_is_explained():
    with pytest.raises(ValueError, match="returns 2 feature maps, but there are anchor sizes for 1"):
        anchors_of(AnchorsGenerator(), 64, 64, [8, 16])
