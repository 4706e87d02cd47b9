"""Finding images that look alike, by their small grey thumbnails.

Comparing all pairs would take quadratic time. Random projection trees (Dasgupta and Freund, 2008) put images that look
alike into small leaves, and only those are compared.
"""

import binascii
from collections.abc import Sequence

import numpy as np

from data_utils.images.decoding import THUMBNAIL_SIDE, ImageFacts

TREES, LEAF, NEIGHBOURS = 4, 256, 4
FREQUENCIES = 8  # of the thumbnail's cosine transform, along each side
CELLS = THUMBNAIL_SIDE**2
_CHUNK = 1024


def thumbnails(images: Sequence[ImageFacts], indices: np.ndarray) -> np.ndarray:
    """Unpack the thumbnails of some images, as [N, side, side] grey levels."""
    pixels = b"".join(binascii.a2b_base64(images[index].thumbnail) for index in indices.tolist())
    return np.frombuffer(pixels, np.uint8).reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE).astype(np.float32)


def chunks(rows: np.ndarray) -> list[np.ndarray]:
    """Cut an array into parts whose thumbnails take little memory."""
    return np.array_split(rows, len(rows) // _CHUNK + 1)


def spectrum(pictures: np.ndarray) -> np.ndarray:
    """Compute the lowest frequencies of the thumbnails' cosine transform, as [N, FREQUENCIES, FREQUENCIES]."""
    places = (np.arange(THUMBNAIL_SIDE) + 0.5) * np.pi / THUMBNAIL_SIDE
    cosines = np.cos(np.arange(FREQUENCIES)[:, None] * places).astype(np.float32)
    return (pictures.reshape(-1, CELLS) @ np.kron(cosines, cosines).T).reshape(-1, FREQUENCIES, FREQUENCIES)


def without_shading(pictures: np.ndarray) -> np.ndarray:
    """Subtract a smooth surface from each thumbnail. Of a fine texture, such as steel, that is nearly all there is."""
    curves = np.linalg.qr(np.vander(np.linspace(-1, 1, THUMBNAIL_SIDE, dtype=np.float32), 4))[0]
    surfaces = np.kron(curves, curves)
    return pictures - (pictures.reshape(-1, CELLS) @ surfaces @ surfaces.T).reshape(pictures.shape)


def near_pairs(points: np.ndarray, radius: float, leaf_size: int = 0) -> np.ndarray:
    """Find most pairs of a point and one of its nearest neighbours within `radius`: [P, 2], the lower index first."""
    random, found = np.random.default_rng(0), [np.empty((0, 2), dtype=np.int64)]
    leaf_size = max(leaf_size, LEAF)
    if len(points) < 2:
        return found[0]
    trees = TREES if len(points) > leaf_size else 1  # one leaf holds all pairs
    for _ in range(trees):
        for leaf in _leaves(points, leaf_size, random):
            own = points[leaf] - points[leaf[0]]
            squares = (own * own).sum(axis=1)
            distances = squares - 2 * own @ own.T  # squared, less each row's own square
            np.fill_diagonal(distances, np.inf)
            if len(rows := np.flatnonzero(distances.min(axis=1) + squares < radius**2)[:, None]):
                nearest = distances[rows[:, 0]].argpartition(min(NEIGHBOURS, len(leaf) - 1), axis=1)[:, :NEIGHBOURS]
                near = distances[rows, nearest] + squares[rows] < radius**2
                found.append(leaf[np.stack(np.broadcast_arrays(rows, nearest), axis=2)[near]])
    return np.unique(np.sort(np.concatenate(found), axis=1), axis=0)


def _leaves(points: np.ndarray, leaf_size: int, random: np.random.Generator) -> list[np.ndarray]:
    """Halve the points along a random direction, again and again."""
    depth = max(0, int(np.ceil(np.log2(len(points) / leaf_size))))
    leaves = [np.arange(len(points))]
    for along in random.standard_normal((depth, points.shape[1]), dtype=np.float32) @ points.T:
        ordered = (leaf[along[leaf].argpartition(len(leaf) // 2)] for leaf in leaves)
        leaves = [half for leaf in ordered for half in (leaf[: len(leaf) // 2], leaf[len(leaf) // 2 :])]
    return leaves
