"""MobileNetV3-Large (Howard et al., 2019), without its classifier."""

from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d, SqueezeExcitation

from backbone.feature_pyramid import BackboneWithFPN
from backbone.layers import NormLayer, conv_block, he_normal, initialise_convs, train_last_stages


class Shape(NamedTuple):
    kernel: int
    stride: int
    wide: int  # channels
    squeezed: int  # channels of its squeeze-and-excitation; 0 for none
    out_channels: int


# The paper's table 1, by stage. The first two stages use ReLU, and the others hard swish.
STAGES = (
    (Shape(3, 1, 16, 0, 16), Shape(3, 2, 64, 0, 24), Shape(3, 1, 72, 0, 24)),
    (Shape(5, 2, 72, 24, 40), Shape(5, 1, 120, 32, 40), Shape(5, 1, 120, 32, 40)),
    (Shape(3, 2, 240, 0, 80), Shape(3, 1, 200, 0, 80), Shape(3, 1, 184, 0, 80), Shape(3, 1, 184, 0, 80)),
    (Shape(3, 1, 480, 120, 112), Shape(3, 1, 672, 168, 112)),
    (Shape(5, 2, 672, 168, 160), Shape(5, 1, 960, 240, 160), Shape(5, 1, 960, 240, 160)),
)


class SqueezedResidual(nn.Module):
    """Extends MobileNetV2's inverted residual: some also weigh their channels by squeeze-and-excitation."""

    def __init__(self, in_channels: int, shape: Shape, activation: type[nn.Module], norm_layer: NormLayer) -> None:
        super().__init__()
        block, wide = partial(conv_block, norm_layer=norm_layer), shape.wide
        self.block = nn.Sequential()
        if wide != in_channels:
            self.block.append(block(in_channels, wide, 1, activation=activation))
        self.block.append(block(wide, wide, shape.kernel, stride=shape.stride, groups=wide, activation=activation))
        if shape.squeezed:
            self.block.append(SqueezeExcitation(wide, shape.squeezed, scale_activation=nn.Hardsigmoid))
        self.block.append(block(wide, shape.out_channels, 1))
        self.adds_input = shape.stride == 1 and in_channels == shape.out_channels

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x) if self.adds_input else self.block(x)


class MobileNetV3Features(nn.Sequential):
    """Maps [N, 3, H, W] images to [N, 960, H / 32, W / 32] features."""

    stage_ends = ("1", "3", "6", "12", "15", "16")

    def __init__(self, norm_layer: NormLayer = FrozenBatchNorm2d) -> None:
        channels = 16
        super().__init__(conv_block(3, channels, 3, stride=2, norm_layer=norm_layer, activation=nn.Hardswish))
        for stage, shapes in enumerate(STAGES):
            for shape in shapes:
                self.append(SqueezedResidual(channels, shape, nn.ReLU if stage < 2 else nn.Hardswish, norm_layer))
                channels = shape.out_channels
        self.append(conv_block(channels, 960, 1, norm_layer=norm_layer, activation=nn.Hardswish))
        initialise_convs(self, he_normal)


def mobilenet_v3_fpn_backbone(norm_layer: NormLayer = FrozenBatchNorm2d, trainable_layers: int = 3) -> BackboneWithFPN:
    """Build MobileNetV3 with torchvision's FPN, with no weights loaded: two maps of stride 32 and one of 64."""
    features = MobileNetV3Features(norm_layer)
    train_last_stages(features, trainable_layers)
    return BackboneWithFPN(features, {"13": "0", "16": "1"}, [160, 960], 256)
