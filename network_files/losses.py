"""The multi-task loss of Ren et al. (2015), equation 1. The RPN and the RoI heads each have one:

    L = 1/N sum_i L_cls(p_i, p*_i)  +  1/N sum_i [i is positive] smooth_L1(t_i - t*_i)

i runs over the N anchors or RoIs that were sampled from the batch; p and t are the predicted class probabilities and
box deltas, and p* and t* their targets. The paper divides the RPN's second term by the number of anchor locations and
weighs it by 10, which comes to about the same.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def objectness_loss(logits: Tensor, positive: Tensor, valid: Tensor) -> Tensor:
    """The RPN's L_cls, over [N, S] sampled anchors: -log p for a positive one, and -log(1 - p) for a negative."""
    losses = F.binary_cross_entropy_with_logits(logits.float(), positive.float(), reduction="none")
    return losses.where(valid, 0).sum() / valid.sum().clamp(min=1)


def class_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The RoI heads' L_cls, over [R, K] logits: -log softmax(logits)[label]."""
    return F.cross_entropy(logits.float(), labels)


def delta_loss(deltas: Tensor, targets: Tensor, positive: Tensor, count: Tensor | int) -> Tensor:
    """The box regression loss, over [..., 4] deltas. Only the targets of `positive` entries are read.

    smooth_L1(x) = 0.5 x² / beta if |x| < beta, else |x| - 0.5 beta. The paper has beta = 1, and torchvision 1/9.
    """
    positive = positive[..., None]
    errors = deltas.float().where(positive, 0) - targets.where(positive, 0)
    return F.smooth_l1_loss(errors, torch.zeros_like(errors), beta=1 / 9, reduction="sum") / count
