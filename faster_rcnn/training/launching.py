"""`--device 0,1`: start a process for each device, as torchrun would, and in the same way on every system."""

import multiprocessing
import os
import pickle
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import distributed as dist
from torch.multiprocessing import ProcessExitedException, spawn

from data_utils.errors import UserError
from faster_rcnn.cli import errors_as_messages
from train_utils.distributed import PATIENCE, backend_for, leave
from train_utils.spawning import CannotBeSent, pickled, starting_children
from train_utils.stop_signals import Stopped, stop_after, stop_requests

T = TypeVar("T")
SECONDS_TO_STOP = 20  # for the other processes, once one has ended; then they are asked to, and at last killed


def launch(job: Callable[[], T], devices: list[torch.device]) -> T:
    """Call `job` in a process for each device, and return the first one's result."""
    try:
        content = pickled(job)
    except CannotBeSent as error:
        raise UserError(f"Your parts cannot be sent to other processes ({error}). Use torchrun.") from error
    lifeline, held = multiprocessing.Pipe(duplex=False)  # the ranks stop once it is closed, or this process is gone
    with tempfile.TemporaryDirectory() as folder, stop_requests() as interrupted, held:
        threads, method = max(1, torch.get_num_threads() // len(devices)), multiprocessing.get_start_method()
        Path(folder, "job").write_bytes(content)
        with starting_children(content):
            ranks = spawn(_work, (Path(folder), devices, threads, method, lifeline), len(devices), join=False)
        try:
            while not ranks.join(timeout=0.1, grace_period=SECONDS_TO_STOP):
                if interrupted.is_set():
                    held.close()
        except ProcessExitedException as error:
            if interrupted.is_set() or error.exit_code == 130:
                raise Stopped("") from None
            cause = f"Process {error.error_index} ended with status {error.exit_code}"
            raise UserError(f"{cause}, so all were stopped.") from None
        return pickle.loads(Path(folder, "result").read_bytes())


def _work(rank: int, folder: Path, devices: list[torch.device], threads: int, method: str, lifeline: Any) -> None:
    def wait_for_the_end() -> None:
        with suppress(OSError, EOFError):
            lifeline.recv()

    stop_after(wait_for_the_end)
    size = len(devices)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    torch.set_num_threads(threads)
    multiprocessing.set_start_method(method, force=True)  # for the loader's workers
    with errors_as_messages():
        store = dist.FileStore(str(folder / "store"), size)  # which needs no port, and no libuv
        dist.init_process_group(backend_for(devices[rank]), None, PATIENCE, size, rank, store)
        # Written a moment ago, in a folder that only this user can open.
        result = pickle.loads((folder / "job").read_bytes())()
        leave()
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
