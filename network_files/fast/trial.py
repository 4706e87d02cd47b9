"""A GPU kernel is used only after it has given the plain result on the user's own GPU, and has been faster there."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from network_files.fast.fixed_shapes import shapes_are_fixed
from network_files.fast.guard import is_wanted

T = TypeVar("T")
PLAIN_CALLS = 2  # come first, so that a single photo does not wait for a compiler
TRIALS = 2
DEVICES = {"cuda"}

log = logging.getLogger("faster_rcnn")


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait(device)
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    wait(device)
    return (time.perf_counter() - began) / repeats


def warm_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Time `work` once it is warm. On a GPU, the first calls pay for cuDNN's plans and for the kernels' trials."""
    calls = PLAIN_CALLS + TRIALS + 1 if device.type in DEVICES else 2
    return min(seconds(work, device) for _ in range(calls))


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160]


def is_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Tell whether two tensors differ by at most `tolerance` of their norm; for integers, in that share of entries."""
    if not first.is_floating_point():
        return bool((first != second).sum() <= tolerance * first.numel())
    return bool((first.float() - second.float()).norm() <= tolerance * second.float().norm())


@dataclass
class Trial(Generic[T]):
    """Chooses between a kernel and the plain computation, for each device and each kind of call."""

    name: str  # as FASTER_RCNN_SKIP has it
    title: str
    agree: Callable[[T, T], bool]
    verdicts: dict[Hashable, bool] = field(default_factory=dict)
    _calls: Counter[Hashable] = field(default_factory=Counter)
    _unable: set[torch.device] = field(default_factory=set)  # where the kernel does not run at all

    def run(self, fast: Callable[[], T], plain: Callable[[], T], x: Tensor, sizes: Sequence[int]) -> T:
        """Return `fast()` once calls of this kind have passed their trial, and otherwise `plain()`.

        Neither may change its inputs, of which `x` is one. Calls are of one kind if their `sizes` are alike, to
        within a power of two.
        """
        if not self._applies(x):
            return plain()
        kind = (x.device, *(int(size).bit_length() for size in sizes))
        if self.verdicts.get(kind):
            return fast()
        result = plain()
        if kind not in self.verdicts and not shapes_are_fixed():
            self._calls[kind] += 1
            if self._calls[kind] > PLAIN_CALLS and (fault := self._fault(fast, plain, result, x.device)):
                if all(self.verdicts.values()):  # say it once
                    where = "" if x.device in self._unable else " for some sizes"
                    log.info(f"{self.title} is not used{where}: {fault}.")
                self.verdicts[kind] = False
            elif self._calls[kind] >= PLAIN_CALLS + TRIALS:
                self.verdicts[kind] = True
        return result

    def _applies(self, x: Tensor) -> bool:
        is_eager = type(x) is Tensor and not torch.jit.is_tracing()
        is_able = x.device.type in DEVICES and x.device not in self._unable
        return is_able and is_eager and x.numel() > 0 and is_wanted(self.name)

    def _fault(self, fast: Callable[[], T], plain: Callable[[], T], result: Any, device: torch.device) -> str | None:
        try:
            if not self.agree(fast(), result):
                return "its result differs from PyTorch's on this GPU"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # noqa: BLE001 (no Triton, no C compiler, an old GPU: each fails in its own way)
            self._unable.add(device)
            return f"it cannot run here ({first_line(error)})"
        return "it is no faster on this GPU" if seconds(fast, device, 5) >= seconds(plain, device, 5) else None
