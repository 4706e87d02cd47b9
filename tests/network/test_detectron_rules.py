"""The Detectron variant's other differences, against numbers worked out by hand. Its anchors are in test_anchors."""

import math

import pytest
import torch
from torch import nn
from torchvision.ops import nms

from backbone import FeaturePyramidNetwork
from faster_rcnn import accelerate, create_model
from network_files import ImageList, RegionProposalNetwork, RPNHead
from network_files.boxes import Targets

LARGE = ImageList(torch.zeros(1, 3, 1, 1), [(999, 999)])


@pytest.fixture(scope="module")
def model():
    return create_model("resnet50_fpn_detectron", 81)


def test_the_preset_has_the_rules(model):
    assert model.backbone.fpn.upsampling == "bilinear" and model.rpn.ignore_edge_anchors
    assert (model.rpn.post_nms_top_n_per_level, model.rpn.post_nms_top_n) == (2000, {"training": 1000, "testing": 1000})
    assert create_model("resnet50_fpn_detectron", 3, roi_pool="pool").roi_heads.box_roi_pool.mode == "pool"


def test_a_stride_in_the_first_conv_sees_one_pixel_in_four(model):
    for stage in (model.backbone.body.layer2, model.backbone.body.layer3, model.backbone.body.layer4):
        x = torch.rand(1, stage[0].conv1.in_channels, 4, 4, requires_grad=True)
        stage[0](x).sum().backward()
        assert (x.grad[0].abs().sum(0) > 0).int().tolist() == [[1, 0, 1, 0], [0, 0, 0, 0]] * 2


@pytest.mark.parametrize(("upsampling", "row"), [("bilinear", [0, 1, 3, 4]), ("nearest", [0, 0, 4, 4])])
def test_upsampling(upsampling, row):
    fpn = FeaturePyramidNetwork([1, 1], 1, upsampling=upsampling)
    for block in (*fpn.inner_blocks, *fpn.layer_blocks):
        nn.init.dirac_(block[0].weight)
    assert fpn({"0": torch.zeros(1, 1, 2, 4), "1": torch.tensor([[[[0.0, 4.0]]]])})["0"][0, 0].tolist() == [row, row]


def rpn_with(top_n=10, **rules):
    counts = {"training": top_n, "testing": top_n}
    return RegionProposalNetwork(nn.Identity(), RPNHead(1, 1), 0.7, 0.3, 256, 0.5, counts, counts, 0.7, **rules)


@pytest.mark.parametrize(("ignore", "negatives"), [(True, 1), (False, 3)])
def test_anchors_across_the_edge_are_left_out_of_the_loss(ignore, negatives):
    rpn = rpn_with(ignore_edge_anchors=ignore)
    nn.init.constant_(rpn.head.cls_logits.bias, math.log(3))  # every anchor says 3/4
    anchors = torch.tensor([[0.0, 0, 9, 9], [20, 20, 31, 31], [-1, 20, 9, 30], [20, 0, 32, 9]])
    targets = Targets.pad([{"boxes": anchors[:1], "labels": torch.tensor([1])}])
    images = ImageList(torch.zeros(1, 3, 64, 64), [(32, 32)])
    rpn.anchor_generator.forward = lambda *_: [anchors]
    loss = rpn(images, {"0": torch.zeros(1, 1, 2, 2)}, targets)[1]["loss_objectness"]
    assert loss.item() == pytest.approx((math.log(4 / 3) + negatives * math.log(4)) / (1 + negatives))


@pytest.mark.parametrize(("per_level", "lefts"), [(None, [0, 20, 40]), (2, [0, 20, 0])])
def test_each_level_keeps_its_own_best_and_then_the_image(per_level, lefts):
    # The second box repeats the first, and the last two are padding.
    boxes = torch.tensor([[left, 0.0, left + 10, 10] for left in (0, 1, 20, 40, 0, 60)] + [[0.0] * 4] * 2).view(
        1, 2, 4, 4
    )
    scores = torch.tensor([[[0.9, 0.8, 0.7, 0.6], [0.5, 0.4, 1, 1]]])
    assert (
        rpn_with(3, post_nms_top_n_per_level=per_level).filter_proposals(boxes, scores, LARGE).boxes[0, :, 0].tolist()
        == lefts
    )


@pytest.mark.parametrize("per_level", [None, 12])
@pytest.mark.parametrize("seed", range(5))
def test_nms_on_the_best_proposals_alone_gives_the_same_ones(seed, per_level, monkeypatch):
    """The images are ever more crowded: the first needs one try, and the last has too few survivors in all."""
    torch.manual_seed(seed)
    corners = torch.rand(4, 3, 100, 2) * torch.tensor([300.0, 12, 6, 1]).view(4, 1, 1, 1)
    boxes = torch.cat([corners, corners + 20], dim=3)
    scores = (torch.rand(4, 3, 100) * 50).round().sort(descending=True).values / 50  # with many ties
    rpn, looked_at = accelerate(rpn_with(20, post_nms_top_n_per_level=per_level)), []
    monkeypatch.setattr("network_files.boxes.nms", lambda own, *rest: looked_at.append(len(own)) or nms(own, *rest))
    quick = rpn.filter_proposals(boxes, scores, LARGE)
    assert sum(looked_at[:3]) < 60 and sum(looked_at[12:15]) == 0 < sum(looked_at[15:])
    monkeypatch.setenv("FASTER_RCNN_PLAIN", "1")
    plain = rpn.filter_proposals(boxes, scores, LARGE)
    assert torch.equal(quick.boxes, plain.boxes) and torch.equal(quick.valid, plain.valid)
    assert plain.valid[0].all() and not plain.valid[3].all()
