"""What a scan found wrong, and how it is told."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    """Each value heads a list of files."""

    BAD = "unreadable or missing, and left out"
    NO_BOX_LEFT = "left out, having objects but no usable box"
    UNLABELLED = "left out, having no annotation (see --unlabelled-as-background)"
    HELD_OUT = "left out of training, being in the validation split too"
    ONLY_CROWDS = "left out of training, holding only crowd regions"
    EMPTY = "empty boxes dropped"
    BOXLESS = "objects without a box dropped"
    SWAPPED = "swapped corners put right"
    CLIPPED = "boxes clipped to the image"
    TURNED = "boxes turned upright with the photo"
    OTHER_SIZE = "the annotation states another size than the image has; look at the boxes"


class Problem(NamedTuple):
    kind: Kind
    file: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.file}: {self.detail}" if self.detail else self.file


def by_kind(problems: Sequence[Problem]) -> dict[Kind, list[Problem]]:
    groups = {kind: [problem for problem in problems if problem.kind is kind] for kind in Kind}
    return {kind: group for kind, group in groups.items() if group}


def count(number: int, noun: str) -> str:
    """Such as "1 image" and "2,000 boxes"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith(("x", "s")) else "s")
