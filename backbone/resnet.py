"""ResNet-50 (He et al., 2016), without its classifier."""

from pathlib import Path

from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from backbone.feature_pyramid import BackboneWithFPN, Upsampling
from backbone.layers import NormLayer, conv_block, he_normal, initialise_convs, train_last_stages
from backbone.weights import load_part, read_weights


class Bottleneck(nn.Module):
    """A residual block: a 1x1 conv to `width` channels, a 3x3 conv, and a 1x1 conv to four times as many."""

    def __init__(self, in_channels: int, width: int, stride: int, stride_in_1x1: bool, norm_layer: NormLayer) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, width, 1, stride if stride_in_1x1 else 1, bias=False)
        self.bn1 = norm_layer(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1 if stride_in_1x1 else stride, padding=1, bias=False)
        self.bn2 = norm_layer(width)
        self.conv3 = nn.Conv2d(width, 4 * width, 1, bias=False)
        self.bn3 = norm_layer(4 * width)
        self.relu = nn.ReLU(inplace=True)
        fits = stride == 1 and in_channels == 4 * width
        self.downsample = (
            nn.Identity() if fits else conv_block(in_channels, 4 * width, 1, stride=stride, norm_layer=norm_layer)
        )

    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.relu(self.bn2(self.conv2(out)))
        out = self.bn3(self.conv3(out))
        return self.relu(out + self.downsample(x))


class ResNet50(nn.Module):
    """Returns the four stages' maps, of stride 4, 8, 16 and 32.

    A stage halves the map in its first block: in the 3x3 conv, as torchvision's weights expect, or with
    `stride_in_1x1` in the conv before it, as the paper and Detectron have it.
    """

    channels = (256, 512, 1024, 2048)
    stage_ends = ("bn1", "layer1", "layer2", "layer3", "layer4")

    def __init__(self, norm_layer: NormLayer = FrozenBatchNorm2d, stride_in_1x1: bool = False) -> None:
        super().__init__()

        def stage(in_channels: int, width: int, blocks: int, stride: int) -> nn.Sequential:
            first = Bottleneck(in_channels, width, stride, stride_in_1x1, norm_layer)
            return nn.Sequential(
                first, *(Bottleneck(4 * width, width, 1, False, norm_layer) for _ in range(blocks - 1))
            )

        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = norm_layer(64)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = stage(64, 64, blocks=3, stride=1)
        self.layer2 = stage(256, 128, blocks=4, stride=2)
        self.layer3 = stage(512, 256, blocks=6, stride=2)
        self.layer4 = stage(1024, 512, blocks=3, stride=2)
        initialise_convs(self, he_normal)

    def forward(self, x: Tensor) -> list[Tensor]:
        x = self.stem(x)
        maps = []
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = stage(x)
            maps.append(x)
        return maps

    def stem(self, x: Tensor) -> Tensor:
        return self.maxpool(self.relu(self.bn1(self.conv1(x))))


def resnet50_fpn_backbone(
    pretrain_path: str | Path = "",
    norm_layer: NormLayer = FrozenBatchNorm2d,
    trainable_layers: int = 3,
    *,
    stride_in_1x1: bool = False,
    fpn_norm_layer: NormLayer | None = None,
    upsampling: Upsampling = "nearest",
) -> BackboneWithFPN:
    """Build ResNet-50 with an FPN. It returns P2 to P6, of 256 channels and stride 4 to 64, as "0" to "3" and "pool".

    Args:
        pretrain_path: torchvision's ImageNet file. Nothing is downloaded; without it the weights are random.
        norm_layer: the ResNet's batch norm: frozen by default, or `nn.BatchNorm2d` to train it.
        trainable_layers: how many of the last stages are trained, from 0 to 5.
        stride_in_1x1: see `ResNet50`.
        fpn_norm_layer: a normalisation after the FPN's convolutions, as `resnet50_fpn_v2` has.
        upsampling: in the FPN's top-down path.
    """
    body = ResNet50(norm_layer, stride_in_1x1)
    if pretrain_path:
        load_part(body, read_weights(Path(pretrain_path)))
    train_last_stages(body, trainable_layers)
    return BackboneWithFPN(body, None, ResNet50.channels, 256, norm_layer=fpn_norm_layer, upsampling=upsampling)
