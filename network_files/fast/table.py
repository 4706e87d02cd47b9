"""All levels of all images as one table with a row a cell, so that one look-up serves the whole batch."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from network_files.fast.memory import rows
from network_files.tensors import constant


def feature_table(maps: Sequence[Tensor]) -> Tensor:
    """Stack the maps into one [cells, C] table, ordered by level, image, row and column."""
    return torch.cat([rows(level) for level in maps]) if len(maps) > 1 else rows(maps[0])


def locate(maps: Sequence[Tensor], level: Tensor, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the first table row, the height and the width of the map of each `level` and `image`."""
    starts = accumulate((m.shape[0] * m.shape[2] * m.shape[3] for m in maps), initial=0)
    layout = constant(tuple((start, *m.shape[2:]) for m, start in zip(maps, starts, strict=False)), level, torch.int64)
    start, height, width = layout[level].unbind(-1)
    return start + image * height * width, height, width
