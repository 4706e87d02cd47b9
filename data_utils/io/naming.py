"""Names for new files and folders, so that neither an input nor an earlier result is overwritten."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from data_utils.errors import UserError

LOCK = ".lock"


def unused(path: Path) -> Path:
    """Return `path`, or with -2, -3, ... before its suffix if that is taken."""
    paths = (path if number == 1 else path.with_stem(f"{path.stem}-{number}") for number in count(1))
    return next(candidate for candidate in paths if not os.path.lexists(candidate))


def fresh_folder(parent: Path, name: str) -> Path:
    """Create `parent/name-<time>`. Of two jobs that try the same name at once, the system lets one have it."""
    plain = re.sub(r"\W+", "-", name)
    wanted = parent / f"{plain}-{time.strftime('%Y%m%d-%H%M%S')}"
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        with suppress(FileExistsError):
            (folder := unused(wanted)).mkdir()
            return folder


@contextmanager
def reserved(folder: Path, seconds_to_wait: float = 0) -> Iterator[Path]:
    """Keep other jobs out of `folder`. The system frees the lock when this process ends, in whatever way."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=seconds_to_wait)
    except Timeout as error:
        raise UserError(f"{folder} is in use by a run that is still going. Choose another --output-dir.") from error
    try:
        yield folder
    finally:
        lock.release()
