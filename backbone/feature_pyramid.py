"""The feature pyramid (Lin et al., 2017): coarse maps know what is there, fine maps know where."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from torch import Tensor, nn
from torch.nn import functional as F

from backbone.layers import NormLayer, conv_block, initialise_convs
from backbone.weights import accept_old_keys

Upsampling = Literal["nearest", "bilinear"]


class FeaturePyramidNetwork(nn.Module):
    """Maps from fine to coarse -> as many maps of `out_channels`, named "0", "1", ..., and a coarser one, "pool"."""

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: int,
        norm_layer: NormLayer | None = None,
        upsampling: Upsampling = "nearest",
    ) -> None:
        super().__init__()
        self.inner_blocks = nn.ModuleList(conv_block(c, out_channels, 1, norm_layer=norm_layer) for c in in_channels)
        self.layer_blocks = nn.ModuleList(
            conv_block(out_channels, out_channels, 3, norm_layer=norm_layer) for _ in in_channels
        )
        self.upsampling = upsampling
        initialise_convs(self, partial(nn.init.kaiming_uniform_, a=1))
        accept_old_keys(self, r"(\w+_blocks\.\d+)\.(weight|bias)", r"\1.0.\2")

    def forward(self, maps: Sequence[Tensor]) -> dict[str, Tensor]:
        levels: list[Tensor] = []
        above = None
        for level in reversed(range(len(maps))):
            merged = self.inner_blocks[level](maps[level])
            if above is not None:
                merged += F.interpolate(above, size=merged.shape[-2:], mode=self.upsampling)
            levels.insert(0, self.layer_blocks[level](merged))
            above = merged
        return {str(index): level for index, level in enumerate(levels)} | {"pool": levels[-1][:, :, ::2, ::2]}


class BackboneWithFPN(nn.Module):
    """A `body` that returns a list of maps with `in_channels`, under a feature pyramid."""

    def __init__(
        self,
        body: nn.Module,
        in_channels: Sequence[int],
        out_channels: int,
        norm_layer: NormLayer | None = None,
        upsampling: Upsampling = "nearest",
    ) -> None:
        super().__init__()
        self.body = body
        self.fpn = FeaturePyramidNetwork(in_channels, out_channels, norm_layer, upsampling)
        self.out_channels = out_channels

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return self.fpn(self.body(x))
