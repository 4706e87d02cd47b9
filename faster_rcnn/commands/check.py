"""`check`: say what a data set holds, and what is wrong with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from PIL import Image

from data_utils.dataset import load_for_training
from data_utils.errors import UserError
from data_utils.images.sheet import sample_sheet
from data_utils.reader import Reader
from data_utils.settings import DataSettings
from data_utils.summary import describe, training_counts


@dataclass(frozen=True, kw_only=True)
class Settings(DataSettings):
    """Count a data set's images and boxes, and list every problem by file. Exits with 1 if `train` would refuse it."""

    output_dir: Annotated[Path | None, "a folder for a sheet of sample pictures with their boxes"] = None


def run(settings: Settings) -> int:
    reader = Reader(settings)
    dataset = reader.survey()
    if settings.output_dir:
        dataset.refuse_inside(settings.output_dir)
    for line in describe(reader, dataset):
        print(line)
    if settings.output_dir and dataset.splits:
        print(f"\nSample pictures: {_save(sample_sheet(dataset), settings.output_dir)}")
    try:
        training, _ = load_for_training(reader, seed=0)
    except UserError as error:  # what was listed above is not listed again
        lines = [line for line in str(error).splitlines() if not line.startswith("  ")]
        print(
            "\nError: `train` would refuse this data.",
            " ".join(f"{line[:-1]}." if line.endswith(":") else line for line in lines),
        )
        return 1
    print(f"\nThe data can be used. `train` would take {training_counts(training)}.")
    said = dataset.notes()
    print(*(f"  {note}\n" for note in training.remarks if note not in said), end="", sep="")
    if (dataset.skipped and not settings.skip_bad_files) or dataset.class_error:
        print(
            "The errors above are in splits that it does not use. They stop `convert`, and `validate` on those splits."
        )
    return 0


def _save(sheet: Image.Image, folder: Path) -> Path:
    path, number = folder / "samples.jpg", 1
    while path.exists():
        number += 1
        path = folder / f"samples_{number}.jpg"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        sheet.save(path, quality=90, subsampling=0)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
    return path
