"""Pixels of more than 8 bits -> 8 bits, with their contrast kept.

Thermal, X-ray and microscope images use a narrow band of their type's range, and no file says which. So each image is
stretched by its own values: a rule that needs no setting, and is the same in training, in `predict` and for arrays.
"""

import sys

import numpy as np
from PIL import Image

WELL_USED = 0.5  # an image that spans this share of its type's range keeps that range
MAX_MARKERS = 3  # different no-data values in one image
MOST_RANGE = 100  # times that of the middle nine tenths; a wider one is not the picture's, and would flatten it
_SMALL_MARKERS = (255, 999, 1023, 4095)
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Convert [H, W] or [H, W, C] integers or floats to uint8.

    Pixels that hold no data come out black, or white if high.
    """
    full = 1 if pixels.dtype.kind in "fb" else 65535
    with np.errstate(over="ignore", invalid="ignore"):
        values = pixels.astype(np.float32)
        low, high = _signal_range(values)
        if low >= 0 and high <= full and (high - low >= WELL_USED * full or low == high or _is_8_bit(values, full)):
            low, high = 0, full
        values -= low
        values *= 255 / (high - low or 1)
    return np.nan_to_num(values, copy=False).clip(0, 255, out=values).round().astype(np.uint8)


def deep_colours(image: Image.Image) -> np.ndarray | None:
    """Read [H, W, 3] uint16 from a 16-bit colour file that has just been opened. Returns None for any other image.

    Pillow keeps only each value's high byte, which leaves 12-bit data 16 levels. Told that the bytes are in the other
    order, it decodes the low ones.
    """
    tiles, file = getattr(image, "tile", None), getattr(image, "fp", None)
    if not (tiles and file and image.format in ("PNG", "TIFF")):
        return None
    layout = tiles[0][3] if image.format == "PNG" else tiles[0][3][0]
    if layout[:-1] not in ("RGB;16", "RGBA;16", "RGBX;16"):
        return None
    swapped = layout[:-1] + _OTHER_BYTE_ORDER[layout[-1]]
    low = Image.open(file, formats=[image.format])
    low.seek(image.tell())
    low.tile = [t._replace(args=swapped if image.format == "PNG" else (swapped, *t[3][1:])) for t in tiles]
    low_bytes = np.asarray(low)[..., :3]
    return np.asarray(image)[..., :3].astype(np.uint16) << 8 | low_bytes


def _signal_range(values: np.ndarray) -> tuple[float, float]:
    """Find the least and the greatest value, without no-data markers, and without hot or dead pixels."""
    valid = np.isfinite(values)
    for _ in range(MAX_MARKERS):
        low, high = _range(values, valid)
        inner_low, inner_high = _range(values, valid & (values > low) & (values < high))
        # A marker, such as 0, -9999 or 65535, is further from all the data than the data is wide.
        width = inner_high - inner_low or np.inf
        far = (
            low <= 0 and inner_low - low > width,
            (high >= 9999 or high in _SMALL_MARKERS) and high - inner_high > width,
        )
        if not any(far):
            break
        valid &= (values > low if far[0] else True) & (values < high if far[1] else True)
    low, high = _range(values, valid)

    # A sensor's faults are single pixels or lines. What fills a block of 2 x 2 is part of the picture.
    a, b, c, d = (np.s_[:-1, :-1], np.s_[:-1, 1:], np.s_[1:, :-1], np.s_[1:, 1:])
    blocks = valid[a] & valid[b] & valid[c] & valid[d]
    floor = _range(np.maximum(np.maximum(values[a], values[b]), np.maximum(values[c], values[d])), blocks)[0]
    ceiling = _range(np.minimum(np.minimum(values[a], values[b]), np.minimum(values[c], values[d])), blocks)[1]
    if (margin := (ceiling - floor) / 4) > 0:
        low, high = max(low, floor - margin), min(high, ceiling + margin)

    # Such as a camera's rows of telemetry, or a marker that resizing has blended into the data.
    step = 1 + max(values.shape) // 512
    sample = values[::step, ::step][valid[::step, ::step]]
    if len(sample):
        least, most = np.percentile(sample, (5, 95)).tolist()
        if high - low > MOST_RANGE * (most - least) > 0:
            low, high = max(low, least - (most - least) * 2), min(high, most + (most - least) * 2)
    return low, high


def _range(values: np.ndarray, among: np.ndarray) -> tuple[float, float]:
    if not among.any():
        return 0, 0
    return float(values.min(where=among, initial=np.inf)), float(values.max(where=among, initial=-np.inf))


def _is_8_bit(values: np.ndarray, full: int) -> bool:
    """Tell whether this is an ordinary photo, however dark, that was scaled up to the type's range."""
    levels = values * (255 / full)
    return bool((abs(levels - levels.round()) < 1e-3).all())
