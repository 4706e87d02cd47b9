"""Calling layers one after the other, with the stock ones among them fused."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from network_files.fast.conv import conv_norm, conv_norm_relu, relu6_
from network_files.fast.guard import is_stock, is_stock_conv

BATCH_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, FrozenBatchNorm2d)


def in_sequence(
    x: Tensor, layers: Iterable[nn.Module], plus: Tensor | None = None, then: nn.Module | None = None
) -> Tensor:
    """Compute `for layer in layers: x = layer(x)`, then `x = x + plus`, and at last `then(x)`."""
    waiting: list[Any] = [*layers][::-1]
    is_private = False  # nobody else has seen `x`, so it may be overwritten
    while waiting:
        layer, following = waiting.pop(), waiting[-1] if waiting else None
        if is_stock(layer, nn.Sequential):
            waiting += [*layer][::-1]
        elif is_stock_conv(layer):
            norm = waiting.pop() if is_stock(following, *BATCH_NORMS) else None
            if not waiting and is_stock(then, nn.ReLU):
                return conv_norm_relu(x, layer, norm, plus)
            if waiting and is_stock(waiting[-1], nn.ReLU) and not _is_pooled(waiting[:-1]):
                x, is_private, waiting = conv_norm_relu(x, layer, norm, None), False, waiting[:-1]
            else:
                x, is_private = conv_norm(x, layer, norm), True
        elif is_private and is_stock(layer, nn.ReLU6):
            x, is_private = relu6_(x), False
        elif is_stock(layer, nn.ReLU) and _is_pooled(waiting):  # the same, on a quarter of the values
            x, is_private = layer(waiting.pop()(x)), False
        else:
            x, is_private = layer(x), False
    if plus is not None:
        x = x.add_(plus) if is_private else x + plus
    return x if then is None else then(x)


def _is_pooled(waiting: list[nn.Module]) -> bool:
    return bool(waiting) and is_stock(waiting[-1], nn.MaxPool2d)
