"""The box around any shape that a labelling tool can draw. Angles are clockwise on the screen."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from data_utils.discovery.listing import RawObject
from data_utils.io.files import number

Box = list[float]  # x1, y1, x2, y2


def around(xs: Sequence[float], ys: Sequence[float]) -> Box | None:
    return [min(xs), min(ys), max(xs), max(ys)] if xs and ys else None


def around_points(points: Any) -> Box | None:
    """Find the box around `points`, which are [[x, y], ...] as they came from a file."""
    if not isinstance(points, list) or not all(isinstance(point, list) and len(point) == 2 for point in points):
        raise ValueError(f"its points are {points!r:.60}, not a list of [x, y]")
    return around([number(x, "a point's x") for x, _ in points], [number(y, "a point's y") for _, y in points])


def centred(x: float, y: float, width: float, height: float) -> Box:
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def rotated(box: Box, degrees: float, pivot: Sequence[float] | None = None) -> Box:
    """Find the box around a rectangle that is turned about `pivot`, or about its centre."""
    if not degrees:
        return box
    x1, y1, x2, y2 = box
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    if pivot:
        dx, dy = x - pivot[0], y - pivot[1]
        x, y = pivot[0] + dx * cos - dy * sin, pivot[1] + dx * sin + dy * cos
    width, height = abs(x2 - x1), abs(y2 - y1)
    return centred(x, y, width * abs(cos) + height * abs(sin), width * abs(sin) + height * abs(cos))


def ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Box:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return centred(x, y, 2 * math.hypot(radius_x * cos, radius_y * sin), 2 * math.hypot(radius_x * sin, radius_y * cos))


def rotation_attribute(value: object) -> float:
    """Read CVAT's angle, in the formats that have no place for one.

    Users have attributes of that name too, as "left".
    """
    try:
        return number(value, "rotation")
    except ValueError:
        return 0


def joined(parts: Iterable[tuple[object, RawObject]]) -> list[RawObject]:
    """Join the parts of one class that share a key other than None, such as a car on both sides of a lamp post."""
    objects: dict[tuple[object, str], RawObject] = {}
    for position, (key, part) in enumerate(parts):
        place = (position if key is None else str(key), part.name)
        if other := objects.get(place):
            corners = [*(other.box or ()), *(part.box or ())]
            part = other._replace(box=around(corners[::2], corners[1::2]))  # noqa: PLW2901
        objects[place] = part
    return list(objects.values())
