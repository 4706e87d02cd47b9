"""RoIAlign as a weighted sum of table rows, for all levels and images in one call.

A sample mixes the 4 cells around it, and a bin averages its samples: with 2x2 of them, a weighted sum of 16 rows.
That is what `embedding_bag` computes, forward and backward, many times faster than torchvision's CPU kernel.

Shapes: R RoIs, C channels, B bins along one side, S samples along one side of a bin.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from network_files.fast.table import feature_table, locate


def roi_align(
    maps: Sequence[Tensor],
    boxes: Tensor,
    level: Tensor,
    image: Tensor,
    output_size: tuple[int, int],
    samples: int,
    maximum: bool = False,
) -> Tensor:
    """Equals `torchvision.ops.roi_align(aligned=False)` on each RoI's own map; `boxes` are in that map's cells.

    With `maximum`, a bin is the largest of its samples and not their mean. Returns [R, C, *output_size].
    """
    table = feature_table(maps)
    start, height, width = locate(maps, level, image)
    y, y_weight = _neighbours(boxes[:, 1], boxes[:, 3], height, output_size[0], samples)
    x, x_weight = _neighbours(boxes[:, 0], boxes[:, 2], width, output_size[1], samples)
    y = start.view(-1, 1, 1, 1) + y * width.view(-1, 1, 1, 1)
    # Every pairing of a vertical and a horizontal neighbour: [R, B, B, S, S, 2, 2]
    index = y[:, :, None, :, None, :, None] + x[:, None, :, None, :, None, :]
    weight = y_weight[:, :, None, :, None, :, None] * x_weight[:, None, :, None, :, None, :]
    bag = 4 if maximum else 4 * samples**2
    weight = (weight * (4 / bag)).to(table.dtype)
    pooled = F.embedding_bag(index.reshape(-1, bag), table, per_sample_weights=weight.reshape(-1, bag), mode="sum")
    if maximum:
        pooled = pooled.view(-1, samples**2, table.shape[1]).amax(dim=1)
    return pooled.view(len(boxes), *output_size, table.shape[1]).permute(0, 3, 1, 2).contiguous()


def _neighbours(low: Tensor, high: Tensor, cells: Tensor, bins: int, samples: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the two cells around each sample and their weights: both [R, B, S, 2]."""
    steps = (torch.arange(bins * samples, device=low.device) + 0.5) / (bins * samples)
    position = low[:, None] + steps * (high - low).clamp(min=1)[:, None]
    last = cells[:, None] - 1
    counts = (position >= -1) & (position <= last + 1)  # a sample further outside the map is zero
    position = torch.minimum(position.clamp(min=0), last)
    before = position.long()
    fraction = position - before
    index = torch.stack([before, torch.minimum(before + 1, last)], dim=-1)
    weight = torch.stack([1 - fraction, fraction], dim=-1) * counts[..., None]
    return index.view(-1, bins, samples, 2), weight.view(-1, bins, samples, 2)
