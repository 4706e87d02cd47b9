"""The layers that turn a RoI's crop into class scores and box deltas. Shapes: R RoIs, C channels, K classes."""

from torch import Tensor, nn
from torch.nn import functional as F

from backbone.layers import NormLayer, conv_block, he_normal, initialise_convs


class TwoMLPHead(nn.Module):
    """Maps [R, C, 7, 7] crops to [R, representation_size] by two fully connected layers."""

    def __init__(self, in_channels: int, representation_size: int) -> None:
        super().__init__()
        self.fc6 = nn.Linear(in_channels, representation_size)
        self.fc7 = nn.Linear(representation_size, representation_size)

    def forward(self, crops: Tensor) -> Tensor:
        hidden = F.relu(self.fc6(crops.flatten(1)))
        return F.relu(self.fc7(hidden))


class ShortcutMLPHead(TwoMLPHead):
    """Adds a linear path around the two layers. Strong features need no more than that to tell the class."""

    def __init__(self, channels: int, side: int, representation_size: int) -> None:
        super().__init__(channels * side * side, representation_size)
        self.shortcut = nn.Linear(channels * ((side - 1) // 2) ** 2, representation_size)

    def forward(self, crops: Tensor) -> Tensor:
        return super().forward(crops) + self.shortcut(F.avg_pool2d(crops, 3, stride=2).flatten(1))


class ConvFCHead(nn.Sequential):
    """Maps [R, C, 7, 7] crops to [R, representation_size] by 3x3 convolutions and one fully connected layer."""

    def __init__(self, channels: int, side: int, convs: int, representation_size: int, norm_layer: NormLayer) -> None:
        super().__init__(
            *(conv_block(channels, channels, 3, norm_layer=norm_layer, activation=nn.ReLU) for _ in range(convs)),
            nn.Flatten(),
            nn.Linear(channels * side * side, representation_size),
            nn.ReLU(inplace=True),
        )
        initialise_convs(self, he_normal)


class FastRCNNPredictor(nn.Module):
    """Maps [R, in_channels] to [R, K] logits and [R, K * 4] deltas. `num_classes` counts the background."""

    def __init__(self, in_channels: int, num_classes: int) -> None:
        super().__init__()
        self.cls_score = nn.Linear(in_channels, num_classes)
        self.bbox_pred = nn.Linear(in_channels, num_classes * 4)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.flatten(1)
        return self.cls_score(x), self.bbox_pred(x)
