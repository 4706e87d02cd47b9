"""Our ViT is timm's, and its cached features land where the augmentation has moved the image."""

import random

import pytest
import timm
import torch
from network_helpers import assert_near
from PIL import Image
from torch.nn import functional as F
from torchvision.transforms.functional import pil_to_tensor

from backbone.dinov2 import neighbour_distances
from backbone.layers import train_last_stages
from backbone.vit import VisionTransformer
from backbone.weights import load_part
from faster_rcnn import create_model
from network_files import GeneralizedRCNNTransform, ImageList
from network_files.cached_features import KEY, CachedFeatures, batch_map
from train_utils.transforms import augmentation, on_canvas


@torch.no_grad()
def test_the_vit_is_timms():
    theirs, ours = timm.create_model("vit_small_patch14_dinov2").eval(), VisionTransformer(stride=14)
    for name, parameter in theirs.named_parameters():
        if "gamma" in name or "cls_token" in name:
            parameter.uniform_(0.2, 1)
    load_part(ours, theirs.state_dict())  # whose last scale is still 1
    x = torch.randn(1, 3, 518, 518)  # at other sizes, timm alone smooths the position embedding
    assert_near(ours(x), torch.cat(theirs.forward_intermediates(x, [8, 11], norm=True, intermediates_only=True), 1))


@pytest.mark.parametrize("stride", [16, 27])
@pytest.mark.parametrize("size", [(32, 32), (96, 224)])
def test_any_size_gives_the_pyramid(stride, size):
    maps = create_model("dinov2_fpn", 3, vit_stride=stride).backbone(torch.rand(2, 3, *size))
    assert [m.shape[1:] for m in maps.values()] == [(64, -(-size[0] // s), -(-size[1] // s)) for s in (8, 16, 32, 64)]


@pytest.mark.parametrize(("count", "blocks"), [(0, []), (1, [9, 10, 11]), (2, [6, 7, 8, 9, 10, 11])])
def test_trainable_layers_are_the_vits(count, blocks):
    body = create_model("dinov2_fpn", 3).backbone.body
    train_last_stages(body, count)
    assert [k for k, block in enumerate(body.vit.blocks) if block.attn.qkv.weight.requires_grad] == blocks
    assert not any(one.requires_grad for one in (body.vit.pos_embed, *body.mobilenet.parameters()))


@pytest.mark.parametrize("seed", range(12))
def test_cached_features_follow_every_augmentation(seed):
    """The "features" are the image's own colours, which tell each place: so they must equal the moved image."""
    random.seed(seed), torch.manual_seed(seed)
    y, x = torch.meshgrid(torch.linspace(0, 1, 200), torch.linspace(0, 1, 300), indexing="ij")
    colours = torch.stack([x, y, torch.ones_like(x)], dim=2)
    target = on_canvas({"boxes": torch.tensor([[90.0, 60, 200, 140]] * 3), "labels": torch.ones(3)}, (200, 300))
    target[KEY] = CachedFeatures(F.avg_pool2d(colours.permute(2, 0, 1), 10).permute(1, 2, 0), torch.eye(3))
    picture = Image.fromarray((colours * 255).round().byte().numpy())
    picture, target = augmentation(["zoom", "hflip", "vflip", "rot90"])(picture, target)
    images = GeneralizedRCNNTransform(170, 999, [0] * 3, [1] * 3)([pil_to_tensor(picture), torch.zeros(3, 70, 70)])[0]
    moved, expected = batch_map([target] * 2, images), F.avg_pool2d(images.tensors, 16)
    inside = expected[0, 2] > 0.999
    assert inside.sum() > 60
    torch.testing.assert_close(moved[0][:, inside], expected[0][:, inside], atol=0.01, rtol=0)


def test_neighbour_distances_draw_an_objects_outline():
    tokens = torch.zeros(1, 4, 4, 5)  # two blocks of two channels: only the second tells the object from the rest
    tokens[:, 0], tokens[:, 2] = 3, 1
    tokens[0, 2:, 1:3, 2:4] = torch.tensor([0, 7.0]).view(2, 1, 1)
    distances = neighbour_distances(tokens, 2)[0]
    left, right, above, below = (side.nonzero().tolist() for side in distances[1::2])
    assert not distances[::2].any() and distances.unique().tolist() == [0, 1]
    assert (left, right) == ([[1, 2], [1, 4], [2, 2], [2, 4]], [[1, 1], [1, 3], [2, 1], [2, 3]])
    assert (above, below) == ([[1, 2], [1, 3], [3, 2], [3, 3]], [[0, 2], [0, 3], [2, 2], [2, 3]])


def test_the_heads_pool_a_roi_with_its_context():
    model, seen = create_model("dinov2_fpn", 3, box_context=1.5), []
    model.roi_heads.box_roi_pool.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1].tolist()))
    images = ImageList(torch.rand(1, 3, 64, 64), [(64, 64)])
    rois = torch.tensor([[10.0, 20, 30, 60]])
    model.roi_heads.predict(model.features(images.tensors), rois, torch.tensor([0]), images)
    assert seen == [[[5, 10, 35, 70]]]
