"""`--device 0,1`: start a process a device through torch's launcher, as torchrun would."""

import logging
import os
import signal
import socket
from pathlib import Path

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from data_utils.errors import UserError
from faster_rcnn.commands.train import Settings
from faster_rcnn.options import as_flags
from train_utils.stop_signals import Stopped


def launch(settings: Settings, processes: int) -> None:
    arguments = [f"--nproc-per-node={processes}", "-m", "faster_rcnn", "train", *as_flags(settings)]
    environment, handlers = os.environ.copy(), {number: signal.getsignal(number) for number in signal.Signals}
    # The processes must find this very package, also in a checkout that is not installed.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.getenv("PYTHONPATH")]))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // processes)))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # each process speaks for itself
    try:
        torchrun.run(torchrun.parse_args(["--master-addr=127.0.0.1", f"--master-port={_free_port()}", *arguments]))
    except SignalException:
        raise Stopped("") from None
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        raise UserError(f"Process {rank} ended with status {failure.exitcode}, so all were stopped.") from error
    finally:  # the launcher leaves its signal handlers behind
        os.environ.clear()
        os.environ.update(environment)
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
