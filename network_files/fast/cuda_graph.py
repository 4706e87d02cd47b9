"""Recording the kernels that a function launches, to launch them all again with one call and no Python."""

from collections.abc import Callable

import torch

from network_files.fast.fixed_shapes import NotFixed

OLDEST_TORCH = "2.13"  # before it, a failed capture leaves the allocator unusable (pytorch issue 180395)


class CudaGraph:
    """A CUDA graph of `work()`. Only one may be alive at a time.

    Destroying a graph frees the cuBLAS workspace of the stream that it was captured on (pytorch issue 193402), and
    torch hands out streams from a small pool. Any other graph could go on writing to that freed memory.
    """

    def __init__(self, work: Callable[[], object], device: torch.device) -> None:
        if torch.__version__ < OLDEST_TORCH:
            raise NotFixed(f"it needs torch {OLDEST_TORCH} or later")
        self.graph, self.device = torch.cuda.CUDAGraph(), device
        with torch.cuda.device(device):
            # Libraries set themselves up at their first call, which a graph must not hold. Warming up on the current
            # stream leaves the capturing one without a workspace, so that it gets one in the graph's own memory pool.
            work()
            try:
                with (
                    torch.cuda.stream(torch.cuda.current_stream()),  # which a failed capture does not put back
                    torch.cuda.graph(self.graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
                ):
                    work()
            except BaseException:  # the random generator may still believe that it is being recorded
                generator = torch.cuda.default_generators[torch.cuda.current_device()]
                generator.graphsafe_set_state(generator.clone_state())
                raise

    def replay(self) -> None:
        with torch.cuda.device(self.device):
            self.graph.replay()
