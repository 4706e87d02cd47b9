"""What a detector found in one image."""

import io
import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from data_utils.images.drawing import draw_onto

NOTEBOOK_SIDE = 1280


class Detection(NamedTuple):
    name: str
    label: int
    score: float
    box: tuple[float, float, float, float]  # x1, y1, x2, y2


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """The D detections in one image, sorted by score. In a notebook it shows as a picture.

    Iterating gives each `Detection`, and so does an index. A slice, a mask or a list of indices gives a `Prediction`.
    """

    image: Image.Image  # upright RGB
    boxes: np.ndarray  # [D, 4]: x1, y1, x2, y2 in its pixels
    scores: np.ndarray  # [D]
    labels: np.ndarray  # [D]; label k is classes[k - 1]
    classes: tuple[str, ...]
    file: Path | None = None
    frame: int | None = None  # its number in a video, an animation or a stack, from 0
    time: float | None = None  # seconds
    capped: bool = False  # the model ran out of proposals or detections, so there may be more objects

    @property
    def names(self) -> list[str]:
        return [self.classes[label - 1] for label in self.labels]

    def __len__(self) -> int:
        return len(self.boxes)

    def __iter__(self) -> Iterator[Detection]:
        return map(Detection, self.names, self.labels.tolist(), self.scores.tolist(), map(tuple, self.boxes.tolist()))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            return next(iter(self[[index]]))
        return replace(self, boxes=self.boxes[index], scores=self.scores[index], labels=self.labels[index])

    def draw(self, in_place: bool = False, **style: Any) -> Image.Image:
        """Return a copy of the image with the boxes. `style` is `tags`, `line_thickness`, `font` or `font_size`."""
        picture, names = self.image if in_place else self.image.copy(), dict(enumerate(self.classes, start=1))
        return draw_onto(picture, self.boxes, self.labels, self.scores, names, box_thresh=0, **style)

    def crops(self) -> list[Image.Image]:
        """Return each object's picture."""
        return [self.image.crop((int(x1), int(y1), math.ceil(x2), math.ceil(y2))) for x1, y1, x2, y2 in self.boxes]

    def to_dict(self) -> dict[str, Any]:
        """Return the prediction as a line of detections.jsonl has it."""
        line: dict[str, Any] = {
            "file": self.file and str(self.file),
            "width": self.image.width,
            "height": self.image.height,
            "detections": [
                {"name": name, "label": label, "score": round(score, 5), "box": [round(value, 2) for value in box]}
                for name, label, score, box in self
            ],
        }
        extra = {"frame": self.frame, "time": self.time and round(self.time, 3), "capped": self.capped or None}
        return line | {key: value for key, value in extra.items() if value is not None}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in Counter(self.names).most_common())
        return f"Prediction({counts or 'nothing'})"

    def _repr_png_(self) -> bytes:
        picture, file = self.draw(), io.BytesIO()
        picture.thumbnail((NOTEBOOK_SIDE, NOTEBOOK_SIDE))
        picture.save(file, "PNG")
        return file.getvalue()
