"""Inference on a GPU as a CUDA graph.

For one photo, Python takes four times as long to launch a backbone's kernels as the GPU takes to run them. Once inputs
of one size keep coming, the launches are recorded, and from then on replayed in one call. The recording reads the
weights where they lie, so it follows every change to their values.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

MAX_PIXELS = 2**21  # a larger batch keeps the GPU busy by itself, and its recording would hold much memory
# Layers from these places do nothing but launch kernels.
OUR_LAYERS = ("backbone.feature_pyramid", "backbone.layers", "backbone.mobilenet_v2", "backbone.resnet")
KNOWN_LAYERS = (*OUR_LAYERS, "torch.nn.modules", "torchvision.ops.misc")


@dataclass
class _History:
    latest: object = None
    repeats: int = 0
    patience: int = 3  # doubles with each recording, so that recording never takes a large share of the time
    recording: tuple[object, Callable[[Tensor], Any]] | None = None


_histories: WeakKeyDictionary[nn.Module, _History] = WeakKeyDictionary()


def replayed(module: nn.Module, x: Tensor) -> Any:
    """Equals `module(x)`."""
    eager = not (torch.jit.is_tracing() or torch.compiler.is_compiling())
    if not (eager and x.is_cuda and not torch.is_grad_enabled() and x[:, 0].numel() <= MAX_PIXELS):
        return module(x)
    history, situation = _histories.setdefault(module, _History()), _situation(module, x)
    if (recording := history.recording) and recording[0] == situation:
        return recording[1](x)
    history.repeats = history.repeats + 1 if situation == history.latest else 1
    history.latest = situation
    if situation and history.repeats >= history.patience:
        history.patience *= 2
        history.recording = situation, _record(module, x)
    return module(x)


def _situation(module: nn.Module, x: Tensor) -> list[object] | None:
    """Everything that a recording takes for granted. None if the module has to run as Python."""
    half = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    facts: list[object] = [x.shape, x.dtype, half, torch.is_inference_mode_enabled()]
    facts += [threading.get_ident(), torch.cuda.current_stream(x.device)]  # they alone may use its buffers
    for layer in module.modules():
        altered = layer._forward_hooks or layer._forward_pre_hooks or layer._compiled_call_impl
        if layer.training or altered or "forward" in vars(layer) or not type(layer).__module__.startswith(KNOWN_LAYERS):
            return None
        tensors = (*layer._parameters.values(), *layer._buffers.values())
        facts += [id(layer), *(tensor.data_ptr() for tensor in tensors if tensor is not None)]
    return None if torch.cuda.is_current_stream_capturing() else facts


def _record(module: nn.Module, example: Tensor) -> Callable[[Tensor], Any]:
    graph, source = torch.cuda.CUDAGraph(), example.clone()
    # Autocast's cached copies of the weights would be freed behind the recording's back.
    uncached = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
    stream = torch.cuda.Stream(source.device)
    with torch.cuda.device(source.device), uncached, torch.cuda.graph(graph, None, stream, "thread_local"):
        maps = module(source)

    def replay(x: Tensor) -> Any:
        source.copy_(x)
        graph.replay()
        return maps.clone() if isinstance(maps, Tensor) else {name: level.clone() for name, level in maps.items()}

    return replay
