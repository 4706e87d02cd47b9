"""The folder that a run writes to, which belongs to that run alone."""

import csv
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_utils.errors import UserError
from data_utils.io.atomic import atomic_write, newest, remove
from data_utils.io.files import walk
from data_utils.io.naming import reserved
from data_utils.log import log

RUNS = Path("save_weights")
LAST, BEST = "last.pth", "best.pth"
COCO = Path("coco")  # as weights, it stands for a detector that was trained on COCO
RUN_FILES = (LAST, BEST, "config.json", "results.csv", "report.html")
SECONDS_FOR_WORKERS_TO_END = 8  # the loader workers of a killed run hold its lock until they notice


def newest_weights() -> Path:
    """Find the best.pth of the run that saved last, at any depth of the default folder. Without a run, return COCO."""
    saved = [RUNS / name for name in (walk(RUNS) if RUNS.is_dir() else ()) if Path(name).name in (BEST, LAST)]
    if not saved:
        log.info(
            f"No --weights-path, and no run in {RUNS}: taking a detector for COCO's 80 everyday classes, which is "
            "downloaded once. --weights-path resnet50_fpn_v2 is a slower and more accurate one."
        )
        return COCO
    newest_first = [path.parent for path in sorted(filter(Path.exists, saved), key=os.path.getmtime, reverse=True)]
    if not (folder := next((folder for folder in newest_first if (folder / BEST).exists()), None)):
        raise UserError(f"There is no run with a {BEST} in {RUNS.resolve()}. Train first, or give --weights-path.")
    unscored = f" ({newest_first[0]} is newer, but has no {BEST} yet)" if folder != newest_first[0] else ""
    log.info(f"No --weights-path: using the newest run's {folder / BEST}{unscored}")
    return folder / BEST


def is_a_name(path: Path) -> bool:
    """Tell whether `path` is a bare word with no weights behind it. A data set's folder may well be called coco."""
    return str(path) == path.stem and not path.is_file() and not any((path / name).exists() for name in (BEST, LAST))


def weights_file(path: Path) -> Path:
    """Find the file that --weights-path means. A bare name is left as it is, for the presets to know."""
    return path if is_a_name(path) else existing_weights(path)


def existing_weights(path: Path) -> Path:
    """Check that a weights file exists. A run's folder stands for its best.pth."""
    file = path / BEST if path.is_dir() else path
    if not newest(file).exists():
        raise UserError(f"There are no weights at {file}: the file does not exist.")
    return file


@contextmanager
def claim(folder: Path, resuming: bool) -> Iterator[None]:
    """Keep other runs out of `folder`, and this one out of another's."""
    with reserved(folder, SECONDS_FOR_WORKERS_TO_END if resuming else 0):
        if not resuming and (taken := [name for name in RUN_FILES if (folder / name).exists()]):
            raise UserError(
                f"{folder} already holds a run ({', '.join(taken)}). "
                f"Choose another --output-dir, or continue that run with --resume {folder}"
            )
        for leftover in folder.glob(".*.pth.*.partial"):  # of a save that was killed
            remove(leftover)
        yield


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    with atomic_write(folder / "config.json") as file:
        file.write(json.dumps(config, indent=2, ensure_ascii=False).encode(errors="backslashreplace"))


def write_results(folder: Path, history: Sequence[Mapping[str, float | None]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list({key: None for row in history for key in row}), lineterminator="\n")
    writer.writeheader()
    writer.writerows(
        {key: f"{value:.6g}" if isinstance(value, float) else value for key, value in row.items()} for row in history
    )
    with atomic_write(folder / "results.csv") as file:
        file.write(text.getvalue().encode())
