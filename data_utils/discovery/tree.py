"""The files of a data set, by kind."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from data_utils.discovery.paths import PathIndex, fold, folder_of, name_of, stem_of, suffix_of
from data_utils.images.decoding import IMAGE_SUFFIXES
from data_utils.io.files import read_head, walk

VOC_YEAR = re.compile(r"VOC(\d{4})", re.IGNORECASE)
# Plots and predictions are no data. These are our commands' default folders, then Ultralytics' and YOLOv5's.
_OUTPUT_FOLDER = re.compile(
    r"(save_weights|validation_results|predictions|demo_output|(.*/)?(wandb|mlruns|lightning_logs|work_dirs)"
    r"|(.*/)?runs/(detect|segment|classify|pose|obb|(train|val|test)[^/]*/exp\d*))(?=/|$)"
)
# A folder of any name is a trainer's or a tool's own if it holds one of these.
_OUTPUT_FILES = ("/args.yaml", "/opt.yaml", "/train_batch0.jpg", "/record_mAP.txt", "/last.pth", "/pyvenv.cfg")


class Tree:
    """Holds sorted paths with "/", relative to `root`.

    Those of folders that a data.yaml names elsewhere start with "../".
    """

    def __init__(self, root: Path, prefix: str = "", folders: Iterable[str] = ("",)) -> None:
        self.root = root
        self.prefix = prefix  # tells its files from those of the other data sets, or years, that are read with it
        self.is_devkit = bool(VOC_YEAR.fullmatch(root.name)) or root.name.lower() == "vocdevkit"
        self.folders: list[str] = []  # those that were walked
        self.images: list[str] = []
        self.passed_over: list[str] = []
        self._others: dict[str, list[str]] = defaultdict(list)
        self._folders: dict[tuple[str, str], str | None] = {}  # what `_folder` has found
        paths: list[str] = []
        seen: set[Path] = set()
        for folder in folders:
            if Path(folder) not in seen:
                self.folders.append(folder)
                paths += (found := self._data_in(folder))
                below = map(Path, set(map(folder_of, found)))
                seen |= {f for one in below for f in (one, *one.parents) if f.is_relative_to(folder)}
        paths.sort()
        for path in paths:
            (self.images if (suffix := suffix_of(path)) in IMAGE_SUFFIXES else self._others[suffix]).append(path)

    def _data_in(self, folder: str) -> list[str]:
        paths = list(walk(self.root / folder))
        outputs = {folder_of(path) for path in paths if path.endswith(_OUTPUT_FILES)}
        outputs |= {match[0] for below in set(map(folder_of, paths)) if (match := _OUTPUT_FOLDER.match(below))}
        starts, prefix = tuple(f"{output}/" for output in outputs), f"{folder}/" if folder else ""
        self.passed_over += sorted(prefix + output for output in outputs if not output.startswith(starts))
        return [prefix + path for path in paths if not path.startswith(starts)]

    def files(self, *suffixes: str) -> list[str]:
        return [path for suffix in suffixes for path in self._others[suffix]]

    def head(self, path: str, size: int = 65536) -> bytes:
        return read_head(self.root / path, size)

    def has_image_named(self, path: str) -> bool:
        """Tell whether an image, anywhere, has the stem of this file."""
        return fold(stem_of(path)) in self._stems

    def existing_image(self, written: str, source: str) -> str | None:
        """Find the image at a path that is absolute, or that starts at the file `source` or at the root."""
        written = written.replace("\\", "/")
        if "/" not in written or suffix_of(name_of(written)) not in IMAGE_SUFFIXES:
            return None  # a bare name says nothing about its folder
        for start in dict.fromkeys((folder_of(source), "")):
            if (folder := self._folder(start, folder_of(written) or "/")) is not None:
                path = f"{folder}/{name_of(written)}" if folder else name_of(written)
                if path in self._image_set or os.path.isfile(self.root / path):  # noqa: PTH113 (it never raises)
                    return path
        return None

    def _folder(self, start: str, written: str) -> str | None:
        if (start, written) not in self._folders:
            place = self.root / start / written
            self._folders[start, written] = relative(place, self.root) if os.path.isdir(place) else None  # noqa: PTH112
        return self._folders[start, written]

    @cached_property
    def index(self) -> PathIndex:
        return PathIndex(self.images)

    @cached_property
    def _image_set(self) -> set[str]:
        return set(self.images)

    @cached_property
    def _stems(self) -> set[str]:
        return {fold(stem_of(image)) for image in self.images}


def relative(path: Path, root: Path) -> str:
    """Return `path` as a Tree at `root` writes it.

    Links inside the root keep their names, so that labels pair with them.
    """
    plain = Path(os.path.normpath(path))
    if plain.is_relative_to(root) and plain.exists():
        path, base = plain, root
    else:
        path, base = (path.parent.resolve() / path.name if path.name != ".." else path.resolve()), root.resolve()
    if path.anchor != base.anchor:  # another drive, on Windows
        return path.as_posix()
    return "" if path == base else Path(os.path.relpath(path, base)).as_posix()
