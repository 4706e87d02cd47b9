"""The RPN's loss reads a few hundred of some 200,000 anchors, so only the patches under those need a backward pass.

Shapes: N images, S sampled anchors, C channels.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from network_files.fast.guard import is_stock, is_stock_conv
from network_files.fast.table import feature_table, locate
from network_files.tensors import constant


def patches_apply(blocks: Any, *outputs: nn.Module) -> bool:
    """Tell whether the layers are those that `predict_at` computes: 3x3 convolutions with ReLU, then 1x1 ones."""

    def is_conv(layer: Any, side: int) -> bool:
        plain = ((side, side), (1, 1), (side // 2, side // 2), (1, 1), 1)
        return (
            is_stock_conv(layer)
            and (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups) == plain
        )

    return (
        is_stock(blocks, nn.Sequential)
        and all(
            is_stock(b, nn.Sequential) and len(b) == 2 and is_conv(b[0], 3) and is_stock(b[1], nn.ReLU) for b in blocks
        )
        and all(is_conv(layer, 1) for layer in outputs)
    )


def patches_are_cheaper(blocks: nn.Sequential, maps: Sequence[Tensor], anchors: Tensor) -> bool:
    """Tell whether the patches hold fewer convolution windows than the whole maps do."""
    windows = sum((2 * depth + 1) ** 2 for depth in range(len(blocks)))
    return anchors.shape[1] * windows < len(blocks) * sum(level.shape[2] * level.shape[3] for level in maps)


def predict_at(
    blocks: Any, cls_logits: nn.Conv2d, bbox_pred: nn.Conv2d, maps: Sequence[Tensor], anchors: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the [N, S] logits and [N, S, 4] deltas that the RPN's head gives for `anchors`, and no others."""
    per_cell, device = cls_logits.out_channels, anchors.device
    cell, template = anchors // per_cell, anchors % per_cell
    firsts = constant((0, *accumulate(level.shape[2] * level.shape[3] for level in maps)), anchors, torch.int64)
    level = torch.bucketize(cell, firsts, right=True) - 1
    image = torch.arange(len(anchors), device=device)[:, None]
    start, height, width = (value.view(-1, 1, 1) for value in locate(maps, level, image))
    cell = (cell - firsts[level]).view(-1, 1, 1)

    reach = torch.arange(-len(blocks), len(blocks) + 1, device=device)  # each 3x3 conv sees one cell further
    y, x = cell // width + reach[:, None], cell % width + reach
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)  # [N * S, side, side]
    patches = F.embedding((start + y * width + x) * inside, feature_table(maps))  # [N * S, side, side, C]
    for conv, _ in blocks:
        patches = patches * inside[..., None]  # the zero padding around the map
        windows = patches.unfold(1, 3, 1).unfold(2, 3, 1).flatten(3)
        patches = F.linear(windows, conv.weight.flatten(1), conv.bias).relu()
        inside = inside[:, 1:-1, 1:-1]

    hidden = patches.view(*anchors.shape, -1)
    logits = F.linear(hidden, cls_logits.weight.flatten(1), cls_logits.bias)
    deltas = F.linear(hidden, bbox_pred.weight.flatten(1), bbox_pred.bias).unflatten(-1, (per_cell, 4))
    template = template[..., None]
    return logits.gather(2, template)[..., 0], deltas.gather(2, template[..., None].expand(-1, -1, 1, 4))[:, :, 0]
