"""A fixed-size crop of the feature maps for each region of interest (RoI)."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import ops

from network_files.boxes import area
from network_files.image_list import ImageList
from network_files.tensors import constant

PoolMode = Literal["align", "align-max", "pool"]


class RoIPooler(nn.Module):
    """Crops each RoI by RoIAlign (He et al., 2017), from the one level of a feature pyramid that suits its size.

    A RoI of w x h pixels takes the level k, of stride 2^k, by equation 1 of Lin et al. (2017):

        k = floor(canonical_level + log2(sqrt(w h) / canonical_scale))

    Args:
        featmap_names: the feature maps to pool from.
        output_size: the crop's height and width, in bins.
        sampling_ratio: bilinear samples along each side of a bin; 0 adapts their number to the RoI's size.
        mode: a bin is the mean ("align") or the maximum ("align-max") of its samples, or as in RoIPool the maximum of
            the whole cells that it covers ("pool").
    """

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: int | Sequence[int] = 7,
        sampling_ratio: int = 2,
        *,
        canonical_scale: float = 224,
        canonical_level: int = 4,
        mode: PoolMode = "align",
    ) -> None:
        super().__init__()
        if mode == "align-max" and sampling_ratio < 1:
            raise ValueError("align-max needs a sampling_ratio of 1 or more")
        self.featmap_names = list(featmap_names)
        self.output_size = (
            (output_size, output_size) if isinstance(output_size, int) else (output_size[0], output_size[1])
        )
        self.sampling_ratio = sampling_ratio
        self.canonical_scale = canonical_scale
        self.canonical_level = canonical_level
        self.mode = mode

    @classmethod
    def like(cls, pool: ops.MultiScaleRoIAlign) -> "RoIPooler":
        """Build the pooler that gives the same crops as torchvision's `pool`."""
        scale, level = pool.canonical_scale, pool.canonical_level
        return cls(
            pool.featmap_names, pool.output_size, pool.sampling_ratio, canonical_scale=scale, canonical_level=level
        )

    def forward(self, features: Mapping[str, Tensor], boxes: Tensor, image_index: Tensor, images: ImageList) -> Tensor:
        """Crop [R, 4] boxes, given the [R] images that they lie in. Returns [R, C, *output_size]."""
        maps = self.maps(features)
        scales = self.scales(maps, images.tensors.shape[-2])
        level = self.levels(boxes, scales)
        cells = boxes * constant(tuple(scales), boxes)[level, None]
        return self.crop_levels(maps, cells, level, image_index)

    def crop_levels(self, maps: Sequence[Tensor], cells: Tensor, level: Tensor, image_index: Tensor) -> Tensor:
        """Crop each box from the map of its `level`. The [R, 4] boxes are given in that map's `cells`."""
        rois = torch.cat([image_index[:, None], cells], dim=1)
        crops = cells.new_zeros(len(cells), maps[0].shape[1], *self.output_size)
        for index, feature_map in enumerate(maps):
            chosen = (level == index).nonzero()[:, 0]
            crops[chosen] = self.crop(feature_map.float(), rois[chosen])
        return crops

    def crop(self, feature_map: Tensor, rois: Tensor, scale: float = 1) -> Tensor:
        """Crop from one map. A RoI is its image's index and its box, which `scale` turns into the map's cells."""
        size, samples = self.output_size, self.sampling_ratio
        if self.mode == "pool":
            return ops.roi_pool(feature_map, rois, size, scale)
        if self.mode == "align-max":  # a finer grid with one sample per bin has the very same samples
            fine = ops.roi_align(feature_map, rois, (size[0] * samples, size[1] * samples), scale, 1)
            return F.max_pool2d(fine, samples)
        return ops.roi_align(feature_map, rois, size, scale, samples)

    def maps(self, features: Mapping[str, Tensor]) -> list[Tensor]:
        maps = [level for name, level in features.items() if name in self.featmap_names]
        if not maps:
            raise ValueError(f"RoIs are pooled from the maps {self.featmap_names}, but the backbone has {[*features]}")
        return maps

    def scales(self, maps: Sequence[Tensor], padded_height: int) -> list[float]:
        """Return one over each map's stride, which is taken to be a power of two."""
        return [2.0 ** round(math.log2(int(level.shape[-2]) / int(padded_height))) for level in maps]

    def levels(self, boxes: Tensor, scales: Sequence[float]) -> Tensor:
        """Choose the map for each of the [R, 4] boxes, counted from the finest."""
        level = (self.canonical_level + (area(boxes).sqrt() / self.canonical_scale).log2() + 1e-6).floor()
        return (level + math.log2(scales[0])).clamp(0, len(scales) - 1).long()
