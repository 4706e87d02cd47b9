"""What a format's reader finds in a folder, before any image is opened or any box repaired."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from data_utils.discovery.tree import Tree


class RawObject(NamedTuple):
    """An object as its file has it. From the cache it comes as a plain list, so unpack it by position."""

    name: str
    box: Sequence[float] | None  # x1, y1, x2, y2; None for an object that has no extent, such as a point
    difficult: bool = False
    crowd: bool = False
    area: float | None = None


@dataclass(slots=True, eq=False)
class ListedImage:
    """An image and what is said about it. With an `error`, either file may be missing."""

    tree: Tree
    image: str | None
    source: str | None = None  # the annotation file
    objects: Sequence[Sequence[Any]] | None = None  # of RawObject; None if the image was never labelled
    size: Sequence[float] | None = None  # the width and height that the annotation states
    id: int | None = None  # in a COCO file
    error: str | None = None  # what is wrong with `file`
    shares_source: bool = False  # with other images
    in_fractions: bool = False  # of the image's sides, and not in pixels
    upright: bool = False  # its tool draws on the upright photo, whatever size it states
    resized_from: Sequence[float] | None = None  # the size that it stated, if its boxes have been scaled
    labelled_in: str | None = None  # a file that is not read, but has or may have its labels: it is never background

    @property
    def boxes(self) -> list[Sequence[float]]:
        """The boxes of those objects that have one."""
        return [raw[1] for raw in self.objects or () if raw[1]]

    def repeats(self, other: "ListedImage") -> bool:
        """Tell whether two annotations of one format give the same boxes, in whatever order."""
        return not (self.error or other.error) and self._named_boxes() == other._named_boxes()

    def _named_boxes(self) -> set[tuple[object, ...]]:
        return {(name, *(round(value, 4) for value in box or ())) for name, box, *_ in self.objects or ()}

    def take_labels(self, other: "ListedImage") -> None:
        self.source, self.objects, self.size = other.source, other.objects, other.size
        self.shares_source, self.in_fractions, self.upright = other.shares_source, other.in_fractions, other.upright

    @property
    def file(self) -> str:
        """The file to open to put this sample right."""
        return self.source or self.image or ""

    @property
    def name(self) -> str:
        """A name that stays the same when the data folder moves."""
        return self.tree.prefix + (self.image or self.file)


@dataclass
class Listing:
    samples: list[ListedImage]
    splits: dict[str, list[ListedImage]] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)  # the data's own list, where it has one
    category_ids: dict[str, dict[str, int]] = field(default_factory=dict)  # by COCO file, then by class
    notes: list[str] = field(default_factory=list)
    refusal: str | None = None  # why none of it can be used; raised if this is the format that is chosen
    unreadable: list[str] = field(default_factory=list)  # files for many images, which may have any image's labels
    format: str = ""
    is_devkit: bool = False
