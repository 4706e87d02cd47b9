"""The options of every command that reads a data set."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Says where the data is, and how to read it."""

    data_path: Annotated[Path | tuple[Path, ...], "a data set's folder or label file; several are read as one"] = Path()
    year: Annotated[tuple[str, ...], "years of a VOCdevkit, such as 2007 2012 (default: 2012, else the latest)"] = ()
    classes: Annotated[tuple[str, ...] | Path | None, "a JSON file of class names (default: the data's own)"] = None
    only: Annotated[tuple[str, ...], "keep only these classes; objects of the others become background"] = ()
    rename: Annotated[tuple[str, ...], "OLD=NEW: rename or merge classes as they are read, before --only"] = ()
    train_split: Annotated[str, "the split to train on"] = "train"
    val_split: Annotated[str, "the split to evaluate on during training"] = "val"
    skip_bad_files: Annotated[bool, "skip unreadable or missing files, in place of stopping"] = False
    unlabelled_as_background: Annotated[bool, "treat images without an annotation file as background (no objects)"] = (
        False
    )

    @property
    def data_paths(self) -> tuple[Path, ...]:
        paths = self.data_path if isinstance(self.data_path, tuple | list) else (self.data_path,)
        return tuple(map(Path, paths))

    @property
    def where(self) -> str:
        """The data's place, for messages."""
        return " and ".join(map(str, self.data_paths))

    @property
    def data_name(self) -> str:
        return " and ".join(path.resolve().name for path in self.data_paths)
