"""`download`: fetch a public data set."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from data_utils.public_datasets import SOURCES, download


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Download a public data set: VOC 2007 (0.9 GB, with its test split), VOC 2012 (2 GB) or BCCD (8 MB)."""

    positional: ClassVar[tuple[str, ...]] = ("name",)

    name: Annotated[Literal["voc2007", "voc2012", "bccd"], "the data set"]
    output_dir: Annotated[Path, "the folder to put VOCdevkit or bccd in"] = Path()


def run(settings: Settings) -> None:
    source = SOURCES[settings.name]
    folder = download(source, settings.output_dir)
    print(source.credit)
    print(f'Ready: --data-path "{folder}"')
