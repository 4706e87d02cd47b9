"""Many annotated images in a few flat arrays.

A forked loader worker shares its parent's memory until it writes to it, and merely reading a Python object
writes to its reference count. A list of records would so be copied, page by page, into every worker; arrays are not.
"""

import hashlib
import os
import struct
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import overload

import numpy as np

from data_utils.images.decoding import hash_file
from data_utils.records import AnnotatedImage

_IMAGE = np.dtype([("id", "i8"), ("size", "i8", 2), ("path", "i8", 2), ("objects", "i8", 2), ("file", "u8")])
_OBJECT = np.dtype([("box", "f8", 4), ("label", "i8"), ("area", "f8"), ("difficult", "?"), ("crowd", "?")])

Row = Sequence[float]  # x1, y1, x2, y2, label, area, difficult, crowd, and the four values of the overhang
_ROW = 12


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet(Sequence[AnnotatedImage]):
    """Holds N images, each made into an AnnotatedImage when it is asked for."""

    _images: np.ndarray  # [N] of _IMAGE, whose "path" and "objects" are ranges in the next two
    _paths: bytes
    _objects: np.ndarray  # of _OBJECT
    _overhang: np.ndarray | None  # [objects, 4], if there is any

    @staticmethod
    def of(images: Iterable[AnnotatedImage]) -> "ImageSet":
        builder = ImageSetBuilder()
        for image in images:
            columns = (np.reshape(image.boxes, (-1, 4)), image.labels, image.areas, image.difficult, image.crowd)
            rows = np.column_stack([*columns, np.broadcast_to(image.overhang, columns[0].shape)])
            builder.add(image.path, image.id, image.width, image.height, rows.tolist())
        return builder.build()

    def __len__(self) -> int:
        return len(self._images)

    @overload
    def __getitem__(self, index: int) -> AnnotatedImage: ...
    @overload
    def __getitem__(self, index: slice) -> "ImageSet": ...
    def __getitem__(self, index: int | slice) -> "AnnotatedImage | ImageSet":
        if isinstance(index, slice):
            return self.subset(range(len(self))[index])
        image = self._images[index]
        objects = self._objects[slice(*image["objects"])]
        return AnnotatedImage(
            path=Path(os.fsdecode(self._paths[slice(*image["path"])])),
            id=int(image["id"]),
            width=int(image["size"][0]),
            height=int(image["size"][1]),
            boxes=objects["box"].copy(),  # copies, so that a transform cannot change the labels of later epochs
            labels=objects["label"].copy(),
            areas=objects["area"].copy(),
            difficult=objects["difficult"].copy(),
            crowd=objects["crowd"].copy(),
            overhang=0 if self._overhang is None else self._overhang[slice(*image["objects"])].copy(),
        )

    @property
    def sizes(self) -> np.ndarray:
        """The [N, 2] widths and heights."""
        return self._images["size"].copy()

    @property
    def object_counts(self) -> np.ndarray:
        """The [N] numbers of objects, which is 0 for a background image."""
        return np.diff(self._images["objects"])[:, 0]

    @property
    def labels(self) -> np.ndarray:
        """The labels of all objects, in no particular order."""
        starts = np.zeros(len(self._objects) + 1, np.int64)
        np.add.at(starts, self._images["objects"], np.broadcast_to([1, -1], (len(self), 2)))
        return self._objects["label"][starts.cumsum()[:-1] > 0]

    @property
    def labels_by_image(self) -> np.ndarray:
        """The [P, 2] pairs of an image's index and a label that it has outside crowds, each such pair once."""
        counts = self.object_counts
        image = np.repeat(np.arange(len(self)), counts)
        place = np.arange(len(image)) - (counts.cumsum() - counts)[image]
        objects = self._objects[self._images["objects"][image, 0] + place]
        classes = objects["label"].max(initial=0) + 1
        pairs = np.unique((image * classes + objects["label"])[~objects["crowd"]])
        return np.column_stack(np.divmod(pairs, classes))

    @property
    def only_crowds(self) -> np.ndarray:
        """The [N] mask of images that have objects, but none outside a crowd."""
        first, end = self._images["objects"].T
        singles_before = np.concatenate([[0], np.cumsum(~self._objects["crowd"])])
        return (end > first) & (singles_before[end] == singles_before[first])

    def subset(self, indices: Iterable[int]) -> "ImageSet":
        """Select these images, in this order, with the ids that they have here."""
        return ImageSet(self._images[np.fromiter(indices, np.int64)], self._paths, self._objects, self._overhang)

    def file_hash(self, index: int) -> int:
        return int(self._images[index]["file"]) or hash_file(self[index].path)

    def hashes(self) -> np.ndarray:
        """Return [N, 2] uint64: a hash of each image's file, and one of its labels."""
        objects = (self._objects[first:end].tobytes() for first, end in self._images["objects"].tolist())
        labels = b"".join(hashlib.sha256(one).digest()[:8] for one in objects)
        return np.column_stack([self._images["file"], np.frombuffer(labels, "<u8")])

    def fingerprint(self) -> str:
        """Compute a hash of the images' content and labels, in order, wherever the files are."""
        digest = hashlib.sha256()
        for index, image in enumerate(self._images):
            objects = self._objects[slice(*image["objects"])]
            digest.update(f"{self.file_hash(index)} {len(objects)} ".encode())
            digest.update(objects.tobytes())
        return digest.hexdigest()


class ImageSetBuilder:
    """Collects images one at a time, without a Python object for each box."""

    def __init__(self) -> None:
        self._images = bytearray()
        self._paths = bytearray()
        self._values = array("d")

    def __len__(self) -> int:
        return len(self._images) // _IMAGE.itemsize

    def add(self, path: Path | str, id: int, width: int, height: int, rows: Sequence[Row], file_hash: int = 0) -> None:
        first_byte, first_row = len(self._paths), len(self._values) // _ROW
        self._paths += os.fsencode(path)
        for row in rows:
            self._values.extend(row)
        ranges = first_byte, len(self._paths), first_row, first_row + len(rows)
        self._images += struct.pack("=7qQ", id, width, height, *ranges, file_hash)  # an _IMAGE

    def build(self) -> ImageSet:
        values = np.asarray(self._values).reshape(-1, _ROW)
        objects = np.empty(len(values), _OBJECT)
        objects["box"] = values[:, :4]
        objects["label"], objects["area"], objects["difficult"], objects["crowd"] = values[:, 4:8].T
        overhang = values[:, 8:].copy() if values[:, 8:].any() else None
        return ImageSet(np.frombuffer(self._images, _IMAGE), bytes(self._paths), objects, overhang)
