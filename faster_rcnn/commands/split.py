"""`split`: write train.txt and val.txt for a data set that has none."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from data_utils.discovery.listing import ListedImage
from data_utils.discovery.split_lists import list_folder, list_lines
from data_utils.errors import UserError
from data_utils.problems import Kind, count
from data_utils.reader import Reader
from data_utils.settings import DataSettings
from data_utils.splitting import divide, leaks


@dataclass(frozen=True, kw_only=True)
class Settings(DataSettings):
    """Split a data set into train.txt and val.txt, keeping copies and video frames together. Existing lists stay."""

    val_rate: Annotated[float, "share of the images that go to val.txt"] = 0.5
    seed: Annotated[int, "random seed; the same seed gives the same split"] = 0

    def __post_init__(self) -> None:
        if not 0 < self.val_rate < 1:
            raise UserError(f"--val-rate is a share between 0 and 1, such as 0.2, not {self.val_rate}.")


def run(settings: Settings) -> None:
    reader = Reader(settings)
    paths = free_list_paths(reader, settings)
    write_lists(reader, split_images(reader, settings.val_rate, settings.seed), paths)


def free_list_paths(reader: Reader, settings: Settings) -> dict[str, Path]:
    """Return the paths of train.txt and val.txt. A data set that has a split already is refused."""
    tree, *other_years = dict.fromkeys(sample.tree for sample in reader.listing.samples)
    if other_years:
        raise UserError("Each data set and each year has lists of its own; split one at a time.")
    paths = {side: list_folder(tree) / f"{side}.txt" for side in ("train", "val")}
    for path in paths.values():
        if path.exists():
            raise UserError(f"{path} exists already, and is never overwritten. Move it away to split anew.")
    if reader.find("val") is not None:
        raise UserError(f"{settings.where} has a validation split already.")
    return paths


def split_images(reader: Reader, val_rate: float, seed: int) -> dict[str, list[ListedImage]]:
    """Divide the images into "train" and "val", without any of a test split, and print notes on the data."""
    in_test = leaks(reader, reader.splittable(), {Kind.IN_TEST: reader.find("test") or []})
    images = [image for image in reader.splittable() if image not in in_test]
    sides, whole = divide(reader, images, val_rate, seed, exact=True)
    for note in replace(whole, problems=(*whole.problems, *in_test.values())).notes():
        print(note)
    return sides


def write_lists(reader: Reader, sides: dict[str, list[ListedImage]], paths: dict[str, Path]) -> None:
    lines = list_lines(reader.listing.samples, sides)
    _write_both({paths[side]: "".join(f"{line}\n" for line in lines[side]) for side in sides})
    for side, path in paths.items():
        print(f"{path}: {count(len(sides[side]), 'image')}")


def _write_both(texts: dict[Path, str]) -> None:
    """Write both lists or neither: one alone would look like a finished split."""
    made: list[Path] = []
    try:
        for path, text in texts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8", newline="\n") as file:
                made.append(path)
                file.write(text)
        made.clear()
    except (OSError, UnicodeEncodeError) as error:
        raise UserError(f"Cannot write the lists: {error}") from error
    finally:
        for path in made:
            path.unlink()
