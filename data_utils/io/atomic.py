"""Files that are whole or absent, never half-written.

Windows refuses to replace or rename what another program has open: a virus scanner for a moment, Excel for hours.
"""

import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from data_utils.errors import UserError
from data_utils.log import warn_once

PAUSES = (0.05, 0.1, 0.25, 0.5, 1, 2)  # seconds, between the attempts at a rename


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete and on disk.

    While `path` is locked, the new content is kept beside it, where `newest` finds it.
    """
    partial, spare = path.with_name(f".{path.name}.{os.getpid()}.partial"), _spare(path)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if _renamed(partial, path, () if spare.exists() else PAUSES):
            remove(spare)
        else:
            if not _renamed(partial, spare, PAUSES):
                shutil.copyfile(partial, spare)
            warn_once(f"{path} is open in another program, so its new content is in {spare.name}.")
    finally:
        remove(partial)


def newest(path: Path) -> Path:
    """Return `path`, or the file that holds what could not be written to it."""
    spare = _spare(path)
    return spare if spare.exists() and not (path.exists() and path.stat().st_mtime > spare.stat().st_mtime) else path


def remove(path: Path) -> None:
    """Delete a file that is no longer needed, and that does no harm if it is locked and stays."""
    with suppress(FileNotFoundError, PermissionError):
        path.unlink()


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty, hidden folder whose contents appear in `folder` once they are complete.

    What `folder` already holds stays as it is: a name that is taken is an error.
    """
    existed, is_stranded = folder.is_dir(), False
    partial = (folder if existed else folder.parent) / f".{folder.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        if folder.exists() and not existed:
            raise UserError(f"{folder} is a file; choose another --output-dir.")
        partial.mkdir(parents=True)
        yield partial
        moves = {entry: folder / entry.name for entry in partial.iterdir()} if existed else {partial: folder}
        refuse_existing(folder if existed else folder.parent, (target.name for target in moves.values()))
        if is_stranded := not all(_renamed(source, target, PAUSES) for source, target in moves.items()):
            raise UserError(f"All is written, but another program holds it. Move what is in {partial} to {folder}.")
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error}") from error
    finally:
        if not is_stranded:
            shutil.rmtree(partial, ignore_errors=True)


def refuse_existing(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if os.path.lexists(folder / name):
            raise UserError(f"{folder / name} exists already, and is never overwritten; choose another --output-dir.")


def _spare(path: Path) -> Path:
    return path.with_name(f"{path.stem}.while-locked{path.suffix}")


def _renamed(source: Path, target: Path, pauses: Iterable[float]) -> bool:
    for pause in (0, *pauses):
        time.sleep(pause)
        with suppress(PermissionError):
            source.replace(target)
            return True
    return False
