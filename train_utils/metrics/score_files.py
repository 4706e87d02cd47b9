"""Scores on disk: for people, for programs and for spreadsheets."""

import csv
import io
import json
from dataclasses import astuple, fields
from pathlib import Path

from data_utils.io.atomic import atomic_write
from train_utils.metrics.scores import ClassScores, Scores


def write_scores(folder: Path, scores: Scores, **extra: object) -> None:
    """Write record_mAP.txt, per_class.csv and metrics.json, which also gets the `extra` keys."""
    metrics = json.dumps(scores.as_json() | extra, indent=2, ensure_ascii=False, default=str)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text, encoding in (
        ("record_mAP.txt", scores.summary() + "\n", "utf-8"),
        ("metrics.json", metrics + "\n", "utf-8"),
        ("per_class.csv", _class_table(scores), "utf-8-sig"),  # without the mark, Excel garbles Chinese
    ):
        with atomic_write(folder / name) as file:
            file.write(text.encode(encoding, errors="backslashreplace"))


def _class_table(scores: Scores) -> str:
    table = io.StringIO()
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["class", *(field.name for field in fields(ClassScores))])
    writer.writerows([_spreadsheet_text(name), *astuple(one)] for name, one in scores.per_class.items())
    return table.getvalue()


def _spreadsheet_text(name: str) -> str:
    """Keep a name text with an apostrophe: a spreadsheet runs a cell that starts like a formula, quoted or not."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
