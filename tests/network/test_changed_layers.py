"""Whatever a user does to a layer takes effect, as it does in torchvision."""

import copy

import pytest
import torch
from network_helpers import assert_near, assert_same_detections, photos, targets_for, twins
from test_parity import our_fixed_sampler, their_fixed_sampler
from torch import nn
from torch.nn.utils import parametrizations, prune
from torchvision import models

from backbone import BackboneWithFPN, LastLevelMaxPool
from backbone.layers import train_last_stages
from faster_rcnn import create_model
from network_files.fast import conv, stages


class Doubling(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


def hook(layer):
    layer.register_forward_hook(lambda _, inputs, output: output / 2 + 0.1)


def replace_forward(layer):
    layer.forward = lambda x, forward=layer.forward: forward(x / 2)


CHANGES = {
    "subclass": lambda layer: setattr(layer, "__class__", Doubling),
    "padding_mode": lambda layer: setattr(layer, "padding_mode", "replicate"),
    "hook": hook,
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda _, inputs: inputs[0] / 2),
    "forward": replace_forward,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight norm": parametrizations.weight_norm,
}


def assert_like_torchvision(ours, theirs):
    images = photos()
    with torch.no_grad():
        assert_same_detections(ours.eval()(images), theirs.eval()(images))
    ours.rpn.sampler = ours.roi_heads.sampler = our_fixed_sampler
    theirs.rpn.fg_bg_sampler = theirs.roi_heads.fg_bg_sampler = their_fixed_sampler
    targets = targets_for(images)
    losses = [model.train()(images, targets) for model in (ours, theirs)]
    for name in ("loss_objectness", "loss_rpn_box_reg"):
        torch.testing.assert_close(losses[0][name], losses[1][name], rtol=1e-4, atol=1e-5)
    for loss in losses:
        (loss["loss_objectness"] + loss["loss_rpn_box_reg"]).backward()
    for (name, a), b in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        if b.grad is not None:
            assert_near(a.grad, b.grad, 2e-2, name)


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_convolution_is_called(change):
    pair = twins("mobilenet_v2_fpn", proposals=(40, 60))
    layers = (
        "backbone.body.5.conv.1.0",
        "backbone.body.5.conv.2",
        "backbone.fpn.layer_blocks.0.0",
        "rpn.head.conv.0.0",
    )
    for model in pair:
        for name in layers:
            CHANGES[change](model.get_submodule(name))
    assert_like_torchvision(*pair)


def test_other_activations_and_hooks_on_any_module_take_effect():
    pair = twins("resnet50_fpn", proposals=(40, 60))
    for model in pair:
        model.rpn.head.conv[0][1] = nn.GELU()
        model.backbone.body.layer2[0].relu = nn.LeakyReLU(0.3)
        for name in (
            "backbone.body.maxpool",
            "backbone.body.layer3.0.bn2",
            "backbone.fpn.inner_blocks.1",
            "roi_heads.box_head.fc6",
        ):
            hook(model.get_submodule(name))
    assert_like_torchvision(*pair)


def test_a_hooked_head_is_called_once_and_its_output_is_not_overwritten():
    model, seen = create_model("mobilenet_v2_fpn", 4, min_size=96, norm="live"), []
    for name in ("rpn.head", "backbone.body.3.conv.3"):
        model.get_submodule(name).register_forward_hook(
            lambda _, x, y: seen.append((y, copy.deepcopy(y.detach()) if torch.is_tensor(y) else None))
        )
    model(photos(), targets_for(photos()))
    assert len(seen) == 2 and torch.equal(*seen[0])


def test_plain_mode_uses_no_fast_path_and_gives_the_same(monkeypatch):
    model, images = twins("mobilenet_v2_fpn", proposals=(40, 60))[0], photos()
    with torch.no_grad():
        fast = model(images)
        monkeypatch.setenv("FASTER_RCNN_PLAIN", "1")
        monkeypatch.delattr(conv, "_conv2d")
        monkeypatch.delattr(stages, "predict_at")
        monkeypatch.delattr(stages, "roi_align")
        assert_same_detections(model(images), fast)
    assert all(loss > 0 for loss in model.train()(images, targets_for(images)).values())


def test_a_pyramid_on_any_classifier_is_torchvisions():
    arguments = models.mobilenet_v3_small().features.eval(), {"3": "fine", "8": "coarse"}, [24, 48], 32
    theirs, ours = (
        models.detection.backbone_utils.BackboneWithFPN(*arguments),
        BackboneWithFPN(*arguments, LastLevelMaxPool()),
    )
    ours.load_state_dict(theirs.state_dict())
    x = torch.rand(1, 3, 70, 90)
    torch.testing.assert_close(ours(x), dict(theirs(x)))


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("mobilenet_v2", 3, "4."),
        ("mobilenet_v2_fpn", 2, "7."),
        ("resnet50_fpn", 4, "layer1.0"),
        ("resnet50_fpn", 5, "conv1"),
        ("resnet50_fpn", 0, "none"),
        ("timm:resnet18", 1, "network.layer4.0"),
    ],
)
def test_trainable_layers_count_stages_from_the_end(name, count, first):
    backbone = create_model(name, 3).backbone
    body = getattr(backbone, "body", backbone)
    train_last_stages(body, count)
    assert next((name for name, parameter in body.named_parameters() if parameter.requires_grad), "none").startswith(
        first
    )
