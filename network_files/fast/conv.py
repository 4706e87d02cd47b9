"""Convolution, normalisation and activation in as few passes over the feature map as the device allows."""

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from network_files.fast.batch_norm import LiveBatchNorm
from network_files.fast.direct import DirectConv
from network_files.fast.folding import folded, has_fixed_statistics
from network_files.fast.guard import on_cpu_in_float32
from network_files.fast.linear import LinearProduct
from network_files.fast.memory import empty_map
from network_files.fast.winograd import WinogradConv

# Below these sizes, transforming the tiles and the kernel costs more than Winograd saves.
WINOGRAD_MIN_CHANNELS = 128
WINOGRAD_MIN_PIXELS_A_CHANNEL = 3


def conv_norm(x: Tensor, conv: nn.Conv2d, norm: nn.Module | None = None) -> Tensor:
    """Compute `norm(conv(x))`, for stock layers."""
    if norm is not None and has_fixed_statistics(norm):
        return _conv2d(x, conv, *folded(conv, norm, x))
    y = _conv2d(x, conv, conv.weight, conv.bias)
    if _is_ordinary_batch_norm(norm) and on_cpu_in_float32(y) and y.numel() > y.shape[1]:
        return LiveBatchNorm.apply(y, norm.weight, norm.bias, norm)
    return y if norm is None else norm(y)


def conv_norm_relu(x: Tensor, conv: nn.Conv2d, norm: nn.Module | None, plus: Tensor | None) -> Tensor:
    """Compute `F.relu(norm(conv(x)) + plus)`."""
    y = conv_norm(x, conv, norm)
    return (y if plus is None else y.add_(plus)).relu_()


def relu6_(x: Tensor) -> Tensor:
    """Compute `F.relu6(x)`, and may overwrite `x`. For the backward pass it keeps one map, in recycled memory."""
    return _ReLU6.apply(x) if x.requires_grad and on_cpu_in_float32(x) else F.relu6(x, inplace=True)


def _is_ordinary_batch_norm(norm: nn.Module | None) -> TypeGuard[nn.BatchNorm2d]:
    return type(norm) is nn.BatchNorm2d and norm.affine and norm.track_running_stats and norm.momentum is not None


def _conv2d(x: Tensor, conv: nn.Conv2d, weight: Tensor, bias: Tensor | None) -> Tensor:
    if on_cpu_in_float32(x) and x.ndim == 4 and x.numel() and conv.groups == 1 and conv.dilation == (1, 1):
        geometry, channels = (conv.kernel_size, conv.stride, conv.padding), x.shape[1]
        if geometry == ((1, 1), (1, 1), (0, 0)):
            return LinearProduct.apply(x, weight, bias)
        large = channels >= WINOGRAD_MIN_CHANNELS and x.numel() / channels >= WINOGRAD_MIN_PIXELS_A_CHANNEL * channels
        if geometry == ((3, 3), (1, 1), (1, 1)) and large:
            return WinogradConv.apply(x, weight, bias)
        if weight.requires_grad and torch.is_grad_enabled() and channels > 3:
            return DirectConv.apply(x, weight, bias, conv)
        if weight.numel() > 4 * x.numel():  # torch copies the weight into the map's layout; better the other way round
            x = x.contiguous()
    return F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


class _ReLU6(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = torch.clamp(x, 0, 6, out=empty_map(*x.shape))
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # The output lies strictly between 0 and 6 exactly where the input did.
        (y,) = ctx.saved_tensors
        return torch.ops.aten.hardtanh_backward.grad_input(gradient, y, 0, 6, grad_input=empty_map(*y.shape))
