"""The box around a brush stroke of Label Studio, which stores it as run-length encoded RGBA pixels."""

import io
from typing import Any

from data_utils.formats.shapes import Box

BANDS = 4


def brush_box(encoded: Any, width: int, height: int) -> Box | None:
    """Find the box around the painted pixels, in fractions of the image's sides. Returns None if none is painted."""
    try:
        runs = _painted_runs(bytes(list(encoded)), width * height * BANDS)
    except (ValueError, TypeError) as error:
        raise ValueError("its brush stroke is damaged, or is not of its original_width and original_height") from error
    if not runs:
        return None
    columns: list[int] = []
    rows: list[int] = []
    for first, last in runs:
        (top, left), (bottom, right) = divmod(first // BANDS, width), divmod(last // BANDS, width)
        columns += (left, right) if top == bottom else (0, width - 1)
        rows += (top, bottom)
    return [min(columns) / width, min(rows) / height, (max(columns) + 1) / width, (max(rows) + 1) / height]


def _painted_runs(encoded: bytes, total: int) -> list[tuple[int, int]]:
    """List the first and the last position of each run of values other than 0.

    A header gives the number of values, the bits of a value, and four choices for the bits of a run's length. Each run
    then says whether it repeats one value, which of the choices its length has, that length, and its values.
    """
    bits = io.StringIO("".join(f"{byte:08b}" for byte in encoded))

    def read(count: int) -> int:
        return int(bits.read(count), 2)

    if read(32) != total:
        raise ValueError
    value_bits = read(5) + 1
    length_bits = [read(4) + 1 for _ in range(4)]
    runs, position = [], 0
    while position < total:
        is_repeated = read(1)
        length = read(length_bits[read(2)]) + 1
        for repeats in [length] if is_repeated else [1] * length:
            if read(value_bits):
                runs.append((position, position + repeats - 1))
            position += repeats
    return runs
