"""Non-maximum suppression (NMS): from the best box down, a box is dropped if it overlaps a better one that was kept.

Shapes: N rows that have nothing to do with each other, such as images, of B boxes each.
"""

import torch
from torch import Tensor
from torchvision.ops import batched_nms, nms

from network_files.boxes import pairwise_iou

MOST_SORTED = 2**14  # of longer rows, the best are selected first, which is quicker
VOTE_POWER = 3  # the surer boxes are the better ones, by more than their scores say


def best_first(scores: Tensor, valid: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Select the `count` best `valid` scores of each row, equal ones in their order.

    Returns their [N, count] indices, and a mask that is False where a row has too few.
    """
    scores, index = scores.where(valid, -1), None
    if scores.shape[1] > max(2 * count, MOST_SORTED):  # then ties at the cut may go either way
        index = scores.topk(count, sorted=False).indices.sort().values
        scores = scores.gather(1, index)
    order = scores.argsort(dim=1, descending=True, stable=True)[:, :count]
    index = order if index is None else index.gather(1, order)
    return index, valid.gather(1, index)


def survivors(boxes: Tensor, valid: Tensor, threshold: float, groups: Tensor | None = None) -> Tensor:
    """Mark which `valid` ones of the [N, B, 4] boxes, best first, are kept. Only boxes of one group compete."""
    kept = torch.zeros_like(valid)
    for row in range(len(boxes)):
        index = valid[row].nonzero()[:, 0]
        ranks = -index.float()
        if groups is None:
            chosen = nms(boxes[row, index], ranks, threshold)
        else:
            chosen = batched_nms(boxes[row, index], ranks, groups[row, index], threshold)
        kept[row].index_fill_(0, index[chosen], True)
    return kept


def voted(kept: Tensor, own: Tensor, boxes: Tensor, labels: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Replace each of the [..., D, 4] `kept` boxes by the mean of those that overlap it by `threshold` (box voting).

    Only the [..., B, 4] `boxes` with its `own` label vote, each weighted by a power of its score.
    """
    weights = scores[..., None, :] * (
        (pairwise_iou(kept, boxes) >= threshold) & (own[..., None] == labels[..., None, :])
    )
    weights = (weights / weights.amax(dim=-1, keepdim=True).clamp(min=1e-30)) ** VOTE_POWER
    sums = torch.stack([(weights * boxes[..., None, :, side]).sum(dim=-1) for side in range(4)], dim=-1)  # in float32
    return sums / weights.sum(dim=-1, keepdim=True).clamp(min=1)
