"""Making a pretrained backbone with frozen batch norm safe to fine-tune."""

from itertools import pairwise

import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d


@torch.no_grad()
def even_out_channels(body: nn.Module) -> None:
    """Rescale convolutions and their frozen statistics, so that `body` computes the same but learns evenly.

    A frozen norm divides by a channel's old deviation. Pretraining leaves some channels all but dead, with a deviation
    a thousand times below their neighbours', and there the smallest update is blown up into noise. So each channel
    below its layer's median is scaled up to it. Every norm must directly follow the convolution that feeds it.
    """
    for conv, norm in pairwise(body.modules()):
        if isinstance(conv, nn.Conv2d) and isinstance(norm, FrozenBatchNorm2d):
            variance = norm.running_var + norm.eps
            evened = variance.clamp(min=variance.median())
            factor = (evened / variance).sqrt()
            conv.weight *= factor.view(-1, 1, 1, 1)
            norm.running_mean *= factor
            norm.running_var.copy_(evened - norm.eps)
