"""The options of every command that reads a data set."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Where the data is, and how to read it."""

    data_path: Annotated[Path, "the data set's folder: VOC XML, COCO JSON or YOLO text"] = Path()
    year: Annotated[tuple[str, ...], "years of a VOCdevkit, such as 2007 2012; unset: 2012, or the one there is"] = ()
    classes: Annotated[Path | None, 'a JSON file of class names, {"name": id} or a list; unset: the data\'s own'] = None
    train_split: Annotated[str, "the split to train on"] = "train"
    val_split: Annotated[str, "the split to score during training"] = "val"
    skip_bad_files: Annotated[bool, "go on without unreadable or missing files"] = False
    unlabelled_as_background: Annotated[bool, "take images without an annotation file to hold no objects"] = False
