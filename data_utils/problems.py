"""What a scan found wrong, and how it is told."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

MOST_LISTED = 200  # bad files in one message; `check` lists any number


class Kind(Enum):
    """Names the kinds of problems. Each value heads a list of files."""

    BAD = "unreadable or missing, and left out"
    NO_BOX_LEFT = "left out, since an object without a usable box would become background"
    UNLABELLED = "left out, having no annotation (see --unlabelled-as-background)"
    LABELLED_ELSEWHERE = "left out, and not background, since a file that is not read may have its labels"
    SUPERSEDED = "replaced, since a later --data-path has the same image, with its own labels"
    HELD_OUT = "left out of training, since the validation split has the image or a copy of it"
    IN_TEST = "left out of training, since the test split has the image or a copy of it"
    NAMESAKE = "trained on, but Roboflow made it from an upload of the same name as a validation or test image's"
    ONLY_CROWDS = "left out of training, holding only crowd regions"
    EMPTY = "empty boxes dropped"
    BOXLESS = "objects without a box dropped"
    REPEATED = "repeated boxes counted once"
    RESIZED = "boxes scaled, since the image was resized after labelling"
    SWAPPED = "swapped corners put right"
    CLIPPED = "boxes clipped to the image"
    TURNED = "boxes turned upright with the photo"
    TURN_UNKNOWN = "turned by EXIF, and nothing shows which way it was labelled: taken as upright; look at the boxes"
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
    """Write a number with its noun, such as "1 image" and "2,000 boxes"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith(("x", "s")) else "s")


def some(names: Sequence[str], most: int = 3) -> str:
    """Write the first few names, as "a, b, c, ..."."""
    return ", ".join([*names[:most], "..."] if len(names) > most else names)


def listed(lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - MOST_LISTED:,} more, which `check` lists"] if len(lines) > MOST_LISTED else []
    return "".join(f"\n  {line}" for line in (*lines[:MOST_LISTED], *more))
