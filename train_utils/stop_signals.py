"""Ctrl-C and SIGTERM, held back until the run has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from data_utils.errors import UserError


class Stopped(UserError):
    """The run was asked to stop, and is saved."""


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that the signals set, in place of ending the program."""
    requested = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: requested.set()) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
