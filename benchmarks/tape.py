"""A CUDA graph's rules on the CPU, for the tests and for `gpu.py --rehearse`.

A replay runs the recorded operations on the same scalars and addresses, and no Python. So whatever a real graph would
keep stale stays stale here, and what a real capture would refuse is refused. It shows no races, memory or speed.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from network_files.fast import replay
from network_files.fast.fixed_shapes import NotFixed

aten = torch.ops.aten
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)


def makes_the_host_wait(operation: Any, arguments: Any) -> bool:
    if operation in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    is_nms = operation.namespace == "torchvision" and "nms" in operation.name()
    return is_nms or bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*operation.tags})


class Tape(TorchDispatchMode):
    """Stands in for a `CudaGraph` on the CPU."""

    def __init__(self, work: Callable[[], object], _device: torch.device) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any, Any]] = []
        work()  # the warm-up
        with _NoReading(), self:
            work()

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if makes_the_host_wait(operation, args):
            raise NotFixed(f"{operation} makes the host wait")
        if operation is aten.lift_fresh.default and args[0].ndim:
            raise NotFixed("values are uploaded from the host")
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            # Aliases, since an in-place operation may later give a tensor another shape.
            self.calls.append((operation, *tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self) -> None:
        with torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, result in self.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


class _NoReading(TorchFunctionMode):
    """Refuses the calls that read a tensor but reach no operator on the CPU."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.cpu):
            raise NotFixed(f"{function.__name__} makes the host wait")
        return function(*args, **(kwargs or {}))


@contextmanager
def graphs_on_the_cpu() -> Iterator[None]:
    """Record on a tape, with the GPU's code in place of our CPU kernels."""
    skipped = f"cpu,{os.getenv('FASTER_RCNN_SKIP', '')}"
    with mock.patch.dict(replay.RECORDERS, cpu=Tape), mock.patch.dict(os.environ, FASTER_RCNN_SKIP=skipped):
        yield
