"""What relative paths say: their stem, their split, and which file a path written on another machine means.

They are plain strings with "/", because a data set has hundreds of thousands and pathlib is slow at that.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

from data_utils.images.decoding import IMAGE_SUFFIXES
from data_utils.problems import count

_SPLITS = {"train": "train", "training": "train", "trainval": "trainval", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")
_SPLITS |= {"训练集": "train", "验证集": "val", "测试集": "test"}
_SPLIT_NAME = re.compile(
    rf"(?:obj_|images?_)?({'|'.join(_SPLITS)})(?:_?\d{{4}}|[_ -]?(?:data|set|images|imgs?|labels|list|files))?"
)
_MASK_FOLDERS = {"segmentationclass", "segmentationclassaug", "segmentationobject", "masks"}
_KNOWN_SUFFIXES = IMAGE_SUFFIXES | {".xml", ".txt", ".json"}


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def suffix_of(path: str) -> str:
    dot = path.rfind(".")
    return path[dot:].lower() if dot > path.rfind("/") else ""


def without_suffix(path: str) -> str:
    """Remove an image's or an annotation's suffix. Other dots, as in "a_jpg.rf.0a1b", are part of the name."""
    dot = path.rfind(".")
    return path[:dot] if path[dot:].lower() in _KNOWN_SUFFIXES else path


def stem_of(path: str) -> str:
    return without_suffix(path[path.rfind("/") + 1 :])


def fold(text: str) -> str:
    """Normalise a name, so that those are equal which Windows and macOS take to be the same."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).casefold()


def parts_of(written: str) -> list[str]:
    """Split a path into its parts, as some tool wrote it on any system."""
    return [part for part in written.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def split_named(name: str) -> str | None:
    """Return a split's plain name, such as "val" for "Valid", "val2017" or "obj_valid_data"; otherwise None."""
    match = _SPLIT_NAME.fullmatch(name.lower())
    return _SPLITS[match[1]] if match else None


@lru_cache(maxsize=4096)
def split_of_folder(folder: str) -> str | None:
    """Find a folder's split. Of several, take the one furthest from training: training/test holds test images."""
    names = set(map(split_named, folder.split("/")))
    return next((name for name in ("test", "val", "train", "trainval") if name in names), None)


def split_of(path: str) -> str | None:
    """Find the split whose folder a file lies in."""
    return split_of_folder(folder_of(path))


@lru_cache(maxsize=4096)
def is_mask_folder(folder: str) -> bool:
    """Tell whether a folder is named like one of segmentation masks. It may as well hold photos of face masks."""
    return not _MASK_FOLDERS.isdisjoint(folder.lower().split("/"))


def is_image_folder(folder: str) -> bool:
    """Tell whether a folder's name says that it holds the photos, as train_images does beside train_masks."""
    return bool(re.search(r"(image|img|photo)s?($|[/_ -])", folder.lower()))


def is_as_written(path: str, written: str) -> bool:
    """Tell whether the folders that `written` names, if any, are those that `path` ends in."""
    return "/" not in written.replace("\\", "/") or fold(f"/{folder_of(path)}").endswith(
        fold("".join(f"/{part}" for part in parts_of(written)[:-1]))
    )


def by_ending_note(matches: Sequence[tuple[str, str]]) -> list[str]:
    """Write a note on paths as they were written, and the files that they were taken for."""
    if not matches:
        return []
    written, found = matches[0]
    return [
        f"{count(len(matches), 'path')} not found as written, and matched by the ending: {written} is {found or '.'}"
    ]


class PathIndex:
    """Finds files by the end of their path, since the start is often that of the machine they were labelled on."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = list(paths)
        self._folders = {fold(name_of(folder)) for folder in set(map(folder_of, self._paths))}
        self._by_depth: dict[int, dict[str, list[str]]] = {}

    def find(self, written: str) -> list[str]:
        """Find the files that share the longest ending with `written`. Its case and suffix only break ties."""
        only = self._endings(1).get(written.lower(), [])
        if len(only) == 1:  # a bare stem, as nearly all lists have
            return only
        parts = parts_of(written)
        found: list[str] = []
        for depth in range(1, len(parts) + 1):
            ending = fold("/".join(parts[-depth:]))
            matches = self._endings(depth).get(ending) or self._endings(depth).get(without_suffix(ending), [])
            found = matches or found
            if len(matches) <= 1:
                break
        if split := split_of("/".join(parts)):  # val/1.jpg may be missing, but it is never train/1.jpg
            found = [path for path in found if split_of(path) in (split, None)]
        if len(parts) > 1 and (folder := fold(parts[-2])) in self._folders:  # nor is clip1/1.jpg ever clip2/1.jpg
            found = [path for path in found if folder in fold(path).split("/")]
        if found and not is_mask_folder("/".join(parts[:-1])):  # a missing a.jpg is never the mask a.png
            photos = [path for path in found if not is_mask_folder(folder_of(path))]
            found = photos or [p for p in found if suffix_of(p) in (".jpg", ".jpeg", suffix_of(parts[-1]))]
        if len(found) > 1:
            found = [path for path in found if parts[-1] in (name_of(path), stem_of(path))] or found
        return found

    def _endings(self, depth: int) -> dict[str, list[str]]:
        if depth not in self._by_depth:
            endings = self._by_depth[depth] = {}
            for path in self._paths:
                endings.setdefault(fold("/".join(without_suffix(path).split("/")[-depth:])), []).append(path)
        return self._by_depth[depth]
