"""Child processes that start afresh, as on Windows and macOS: they import the user's program again."""

import io
import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import reduction
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor

MAIN = "__main__"


class CannotBeSent(Exception):
    """A child process could not get this job."""


class DryRunPickler(pickle.Pickler):
    """Leaves out what multiprocessing sends in its own way, as a child starts: tensors, locks, shared values."""

    def reducer_override(self, part: Any) -> Any:
        is_shared = type(part) is Tensor or type(part).__module__.startswith("multiprocessing.")
        return (object, ()) if is_shared else NotImplemented


def pickled(job: object, pickler: type[pickle.Pickler] = pickle.Pickler) -> bytes:
    file = io.BytesIO()
    try:
        pickler(file).dump(job)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        raise CannotBeSent(error) from error
    if MAIN.encode() in file.getvalue() and not Path(getattr(sys.modules[MAIN], "__file__", "")).is_file():
        raise CannotBeSent("what a notebook or a prompt defines cannot be imported")
    return file.getvalue()


@contextmanager
def starting_children(job: bytes) -> Iterator[None]:
    """Let the processes that are started inside import the program only if their pickled `job` has a part of it.

    So a program needs a `__main__` guard only if it defines a data set, a transform or the like of its own.
    """
    main = sys.modules[MAIN]
    if MAIN.encode() not in job:
        sys.modules[MAIN] = ModuleType(MAIN)
    try:
        yield
    finally:
        sys.modules[MAIN] = main


@dataclass
class ByFile:
    """Sends its `content` to a child process through a file.

    A child reads its pipe only once it has imported PyTorch. So with more than a pipe holds, each would start only
    after the one before.
    """

    content: object

    def __reduce__(self) -> tuple[Any, ...]:
        with tempfile.NamedTemporaryFile(delete=False) as file:  # which only this user can open
            reduction.dump(self.content, file)
        return _collect, (Path(file.name),)


def _collect(path: Path) -> object:
    content = path.read_bytes()
    path.unlink()
    return pickle.loads(content)
