"""When a fast path may stand in for a layer: only if calling the layer could do nothing else.

A subclass, a hook, a parametrisation, pruning or a replaced `forward` make a layer the user's own, and it is called.
"""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torchvision import ops

_LIBRARY_LAYERS = {
    *(nn.Conv2d, nn.Linear, nn.BatchNorm2d, nn.LayerNorm, nn.MaxPool2d, nn.AdaptiveAvgPool2d, nn.Flatten, nn.Identity),
    *(nn.ReLU, nn.ReLU6, nn.GELU, nn.Hardswish, nn.Hardsigmoid, ops.FrozenBatchNorm2d, ops.SqueezeExcitation),
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterDict),
}
_OUR_FILES = {
    *("backbone.resnet", "backbone.mobilenet_v2", "backbone.mobilenet_v3", "backbone.vit", "backbone.dinov2"),
    *("backbone.feature_pyramid", "backbone.stages", "backbone.fast.sequence"),
    *(f"network_files.{name}" for name in ("faster_rcnn_framework", "transform", "anchors", "rpn_function")),
    *(f"network_files.{name}" for name in ("roi_head", "roi_pooling", "box_heads")),
}


def fast_paths_allowed() -> bool:
    """FASTER_RCNN_PLAIN=1 switches all of them off. A compiler is given the plain layers, which it fuses itself."""
    return not torch.compiler.is_compiling() and os.environ.get("FASTER_RCNN_PLAIN", "") in ("", "0")


def is_wanted(name: str) -> bool:
    """Tell whether one fast path is on. FASTER_RCNN_SKIP=nms,matcher,cpu switches single ones off."""
    return fast_paths_allowed() and name not in os.environ.get("FASTER_RCNN_SKIP", "").split(",")


def on_cpu_in_float32(x: Tensor) -> bool:
    """Whether our CPU kernels apply. An exporter is given the plain operations, which it knows best."""
    eager = x.is_cpu and is_wanted("cpu") and not torch.jit.is_tracing()
    return eager and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def is_stock(layer: nn.Module | None, *kinds: type[nn.Module]) -> bool:
    """Whether `layer` is exactly one of `kinds`, and nothing is attached to it."""
    return type(layer) in kinds and _is_bare(layer) and not _has_global_hooks() and fast_paths_allowed()


def is_unchanged(layers: Iterable[nn.Module]) -> bool:
    """Whether all are of the kinds that the presets are made of, with nothing attached, and none is compiled."""
    for layer in layers:
        is_known = type(layer) in _LIBRARY_LAYERS or type(layer).__module__ in _OUR_FILES
        if not (is_known and _is_bare(layer)) or layer._compiled_call_impl:
            return False
    return not _has_global_hooks() and fast_paths_allowed()


def _has_global_hooks() -> bool:
    forward = modules._global_forward_hooks or modules._global_forward_pre_hooks
    return bool(forward or modules._global_backward_hooks or modules._global_backward_pre_hooks)


def _is_bare(layer: Any) -> bool:
    hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return not hooks and "forward" not in layer.__dict__


def is_stock_conv(layer: nn.Module | None) -> bool:
    return is_stock(layer, nn.Conv2d) and layer.padding_mode == "zeros" and isinstance(layer.padding, tuple)  # type: ignore[union-attr]
