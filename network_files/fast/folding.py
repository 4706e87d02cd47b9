"""A batch norm with fixed statistics is a scale and a shift per channel, which fold into the convolution before it.

That happens on every pass, so nothing can go stale: the unscaled weight stays the parameter, and trains as it would
have. To launch few kernels, the scales of a whole backbone are computed at once.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from network_files.fast.guard import fast_paths_allowed, is_unchanged

_ready: ContextVar[dict[nn.Module, tuple[Tensor, Tensor]] | None] = ContextVar("scales_and_shifts", default=None)


def has_fixed_statistics(norm: nn.Module) -> bool:
    if isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm):
        return not norm.training and norm.affine and norm.track_running_stats
    return isinstance(norm, FrozenBatchNorm2d)


@contextmanager
def folding_at_once(network: nn.Module, x: Tensor) -> Iterator[None]:
    """Prepare all fixed norms for one pass of `x`; unless `network` holds user code, which may change one."""
    if not fast_paths_allowed() or torch.jit.is_tracing():
        yield
        return
    layers: list[Any] = list(network.modules())
    norms = [layer for layer in layers if has_fixed_statistics(layer)] if is_unchanged(layers) else []
    norms = [n for n in norms if n.eps == norms[0].eps and not (n.weight.requires_grad and torch.is_grad_enabled())]
    ready = {}
    if norms:
        scale, shift = _scale_and_shift(norms)
        sizes = [len(norm.weight) for norm in norms]
        pairs = zip(scale.view(-1, 1, 1, 1).split(sizes), shift.to(computing_type(x)).split(sizes), strict=True)
        ready = dict(zip(norms, pairs, strict=True))
    token = _ready.set(ready)
    try:
        yield
    finally:
        _ready.reset(token)


def folded(conv: nn.Conv2d, norm: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the weight and the bias of a convolution that equals `norm(conv(x))`."""
    if (pair := (_ready.get() or {}).get(norm)) is None:
        scale, shift = _scale_and_shift([norm])
        pair = scale.view(-1, 1, 1, 1), shift
    scale, shift = pair
    bias = shift if conv.bias is None else shift + conv.bias * scale.flatten()
    learns = torch.is_grad_enabled() and (conv.weight.requires_grad or scale.requires_grad)
    if learns or not x.is_cuda or torch.jit.is_tracing():
        return conv.weight * scale, bias
    # One kernel, where autocast and cuDNN would add one each for the type and the layout.
    weight = torch.empty_like(conv.weight, dtype=computing_type(x), memory_format=torch.channels_last)
    return torch.mul(conv.weight, scale, out=weight), bias


def computing_type(x: Tensor) -> torch.dtype:
    """Return the dtype in which a convolution on `x` runs, given autocast."""
    kind = x.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else x.dtype


def _scale_and_shift(norms: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Express (x - mean) / sqrt(variance + eps) * weight + bias as a scale and a shift, for all the norms' channels."""
    columns = zip(*((norm.weight, norm.bias, norm.running_mean, norm.running_var) for norm in norms), strict=True)
    weight, bias, mean, variance = (torch.cat(column) if len(column) > 1 else column[0] for column in columns)
    scale = weight * (variance + norms[0].eps).rsqrt()
    return scale, bias - mean * scale
