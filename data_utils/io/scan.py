"""Reading many files in parallel, and remembering each result until its file changes."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
from tqdm import tqdm

from data_utils.errors import BadFile
from data_utils.io.atomic import atomic_write
from data_utils.io.files import joined_path

CACHE_VERSION = 3  # raise it when a parser's result changes
SETTLED_SECONDS = 2  # the coarsest file clock: a younger file could change again and keep its time stamp
BATCH = 32
ENTRIES_PER_LINE = 1000  # of the cache, which is read and written a line at a time

Entry = tuple[str, str | None, Any]  # a name, its stamp and its result


def scan(root: Path, names: Iterable[str], read: Callable[[Path], Any], threads: int = 1) -> dict[str, Any]:
    """Return `read(root / name)` for each name, or the BadFile that it raised.

    Results are cached as JSON in the user's cache folder, so a tuple may come back as a list. Failures are
    not cached: their cause may be a permission or a missing plug-in, which changes without the file.
    """
    key = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:24]
    reader = f"{read.__module__.rpartition('.')[2]}.{read.__name__}"
    cache_file = user_cache_path("faster-rcnn") / "scans" / f"{key}-{reader}-{CACHE_VERSION}.jsonl"
    stamps = {name: _stamp(joined_path(root, name)) for name in names}
    results = {name: result for name, stamp, result in _load(cache_file) if stamps.get(name) == stamp}
    stale = [name for name in stamps if name not in results]
    if not stale:
        return results

    def read_batch(batch: list[str]) -> dict[str, Any]:
        return {name: _attempt(read, root / name) for name in batch}

    size = max(1, min(BATCH, len(stale) // (4 * threads)))
    pool = ThreadPoolExecutor(threads)
    try:
        with tqdm(total=len(stale), desc="Reading files", unit="file", delay=2, leave=False, disable=None) as progress:
            for batch in pool.map(read_batch, (stale[i : i + size] for i in range(0, len(stale), size))):
                results |= batch
                progress.update(len(batch))
    finally:  # an interrupted scan keeps what it has done
        pool.shutdown(cancel_futures=True)
        good = {name for name, result in results.items() if stamps[name] and not isinstance(result, BadFile)}
        if not good.isdisjoint(stale):
            others = (entry for entry in _load(cache_file) if entry[0] not in stamps)
            _save(cache_file, chain(others, ((name, stamps[name], results[name]) for name in results if name in good)))
    return results


def decoding_threads() -> int:
    """Choose the number of decoding threads. Pillow decodes without Python's lock, but each holds one whole image."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(8, cores or 1)


def _attempt(read: Callable[[Path], Any], path: Path) -> Any:
    try:
        return read(path)
    except BadFile as error:
        return BadFile(error.path, error.cause)  # a new one, whose traceback does not keep the file's content alive


def _stamp(path: str) -> str | None:
    """Make a text that changes whenever the file does. Returns None for a file that must be read afresh."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    if abs(time.time() - status.st_mtime) < SETTLED_SECONDS:
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _load(cache_file: Path) -> Iterator[Entry]:
    with suppress(OSError, ValueError, TypeError), cache_file.open("rb") as file:
        for line in file:
            yield from ((name, stamp, result) for name, stamp, result in json.loads(line))


def _save(cache_file: Path, entries: Iterator[Entry]) -> None:
    # The cache only saves time, so a read-only home is no error. Of two processes at once, the later one wins.
    with suppress(OSError):
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(cache_file) as file:
            while line := list(islice(entries, ENTRIES_PER_LINE)):
                file.write(json.dumps(line, separators=(",", ":")).encode() + b"\n")
