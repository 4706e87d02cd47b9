"""The processes of one distributed job, as torchrun or `--device 0,1` starts them. A lone process is a group of one."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

from data_utils.errors import UserError
from data_utils.log import log
from train_utils.devices import available
from train_utils.stop_signals import end_with_parent

T = TypeVar("T")
PATIENCE = timedelta(hours=1)  # the others wait this long while the first scans the data or downloads


@dataclass(frozen=True)
class Group:
    device: torch.device
    rank: int = 0
    size: int = 1

    @staticmethod
    def current(device: torch.device | str) -> "Group":
        """Return the group of a job that the caller has set up."""
        place = (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else ()
        return Group(torch.device(device), *place)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def say(self, text: str) -> None:
        if self.is_first:
            log.info(text)

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def gather(self, value: T) -> list[T]:
        """Collect every process's value, in the order of their ranks."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def on_first(self, work: Callable[[], T]) -> T:
        """Do `work` in the first process alone. All get its result, or its UserError."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = work()
            except UserError as error:
                outcome[1] = str(error)
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise UserError(outcome[1] if self.is_first else "Stopping, because the first process did.")
        return outcome[0]

    def share_buffers(self, model: nn.Module) -> None:
        """Give all processes the first one's batch-norm statistics."""
        if self.size > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)


def launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def backend_for(device: torch.device) -> str:
    """Choose the backend for a device. Windows has no NCCL, and gloo serves its GPUs too."""
    return "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


@contextmanager
def join(devices: list[torch.device], url: str | None = None) -> Iterator[Group]:
    """Join the other processes, if there are any, and yield this one's place in the job."""
    processes = int(os.environ["WORLD_SIZE"]) if launched() else 1
    device = devices[0]
    if "TORCHELASTIC_RUN_ID" in os.environ:  # ranks that were started by hand may well outlive their shell
        end_with_parent()
    if processes > 1:
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        if device == torch.device("cuda"):
            device = available(torch.device("cuda", local_rank))
        elif local_rank < len(devices):
            device = devices[local_rank]
        elif device.type == "cuda":
            raise UserError(f"--device names {len(devices)} GPUs, but more processes were started on this machine.")
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(device)
    if processes == 1:
        yield Group(device)
        return

    rank, is_ours = int(os.environ["RANK"]), not dist.is_initialized()
    if is_ours:
        if sys.platform == "win32":  # its builds lack libuv, which older releases try all the same
            os.environ.setdefault("USE_LIBUV", "0")
        dist.init_process_group(backend_for(device), url, PATIENCE, processes, rank)
    try:
        yield Group(device, rank, processes)
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            raise UserError(
                f"Process {rank} lost contact with another process of the job, which has probably died. "
                f"Training can go on from its last checkpoint with --resume.\n  {str(error).splitlines()[0]}"
            ) from error
        raise
    if is_ours:
        leave()


def leave() -> None:
    """End the job's process group."""
    time.sleep(0.2)  # gloo's threads need the GIL to free their last tensors, and torch 2.6 joins them while holding it
    dist.destroy_process_group()


def refuse_unguarded_program() -> None:
    """Stop a child process that has come to `train` while it imports the user's program."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise UserError('Each process imports your program. Call `train` under `if __name__ == "__main__":`.')
