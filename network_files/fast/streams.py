"""NMS occupies one of a GPU's many processors while the host waits, so a batch's images take it side by side."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

_threads = ThreadPoolExecutor(8)


def side_by_side(work: Callable[[int], Tensor], count: int, device: torch.device) -> list[Tensor]:
    """Equals `[work(index) for index in range(count)]`. On a GPU, each has a thread and a CUDA stream of its own."""
    if device.type != "cuda" or count == 1:
        return [work(index) for index in range(count)]
    main = torch.cuda.current_stream(device)

    def apart(index: int) -> Tensor:
        stream = torch.cuda.Stream(device)
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            result = work(index)
        stream.synchronize()
        result.record_stream(main)
        return result

    return list(_threads.map(apart, range(count)))
