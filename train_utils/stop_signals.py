"""Ctrl-C and SIGTERM, held back until the run has been saved."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from data_utils.errors import UserError

PARENT = os.getppid()  # before the seconds that importing torch takes, in which it may die
SECONDS_TO_STOP = 60


class Stopped(UserError):
    """The run was asked to stop, and is saved."""


class DataLost(UserError):
    """The run cannot load its images any more. All processes raise it together, between two steps."""


def stop_after(wait: Callable[[], None]) -> None:
    """Stop this process once `wait`, in a thread of its own, has returned. A run saves first, if it still can."""

    def watch() -> None:
        wait()
        signal.raise_signal(signal.SIGTERM)  # on Windows, `os.kill` would not call the handler
        time.sleep(SECONDS_TO_STOP)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def end_with_parent() -> None:
    """Stop this process when its parent is gone.

    A killed torchrun cannot end its ranks, which would keep their GPUs.
    """

    def wait() -> None:
        while os.getppid() == PARENT:
            time.sleep(0.5)

    stop_after(wait)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Yield an event that the signals set, in place of ending the program."""
    requested = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: requested.set()) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
