"""Which photos show one scene, as the frames of a video and the photos of a burst do. A split keeps them together.

Linking two photos in error costs nothing but a little freedom in the split, so the rules are generous. A scene that
would leave too little for the other side is cut where its photos differ most, which in a video gives long stretches.
"""

import re
from collections.abc import Sequence
from itertools import product

import numpy as np

from data_utils.components import DisjointSets, connected_components, pairs_with_equal_keys
from data_utils.discovery.listing import ListedImage
from data_utils.duplicates import named_alike
from data_utils.images.decoding import THUMBNAIL_SIDE, ImageFacts
from data_utils.thumbnails import FREQUENCIES, chunks, near_pairs, spectrum, thumbnails, without_shading

ALIKE = 0.8  # the correlation of two thumbnails' detail that links any two photos
ALIKE_IN_A_ROW = 0.65  # and that which links neighbours by name
MOST_SHIFT = 3  # cells of the thumbnail that the camera may move between two of those
FLAT = 50  # squared grey levels in a whole thumbnail; less detail than this is rounding
COMPARISONS = 2**23  # up to about 3,000 photos, all pairs are compared
MOST_SHARE = 0.75  # of the photos, or of those of one class, that a scene may hold and stay whole
LONGEST_BURST = 8  # such a scene stays whole even if it has all of a class
PIECES, LONGEST_PIECE = 5, 100  # of a scene that is cut


def scene_groups(
    samples: Sequence[ListedImage], images: Sequence[ImageFacts], photos: np.ndarray, shows: np.ndarray
) -> np.ndarray:
    """Number the N images, with the same number for those of one scene.

    Args:
        photos: [N], the lowest index among each image's copies.
        shows: [P, 2], an image's index and a label that it has, each such pair once.
    """
    links = _links(samples, images)
    copies = np.column_stack([np.arange(len(photos)), photos])
    copies = copies[copies[:, 0] != copies[:, 1]]
    scenes = connected_components(len(photos), np.concatenate([copies, links]))
    sizes = np.bincount(scenes)

    is_too_large = sizes > MOST_SHARE * len(photos)
    for label in np.unique(shows[:, 1]):
        counts = np.bincount(scenes[shows[shows[:, 1] == label, 0]], minlength=len(sizes))
        is_too_large |= counts > max(MOST_SHARE * counts.sum(), LONGEST_BURST)
    if not is_too_large.any():
        return scenes
    # A long chain of copies, each like the next, is a slow video. Other copies are never parted.
    is_chain = is_too_large[scenes] & (np.bincount(photos)[photos] > LONGEST_BURST)
    identical = pairs_with_equal_keys(image.pixel_hash for image in images)
    copies = np.concatenate([copies[~is_chain[copies[:, 0]]], identical])
    piece_sizes = np.where(is_too_large, np.clip(sizes / PIECES, 1, LONGEST_PIECE), np.inf)
    return _cut(len(photos), copies, links, piece_sizes[scenes[links[:, 0]]])


def _cut(count: int, copies: np.ndarray, links: np.ndarray, piece_sizes: np.ndarray) -> np.ndarray:
    """Follow the `links`, the strongest first, as long as the pieces stay within each link's piece size."""
    pieces = DisjointSets(count)
    for one, other in copies.tolist():
        pieces.join(one, other)
    limited_links = list(zip(*links.T.tolist(), piece_sizes.tolist(), strict=True))
    for one, other, most in limited_links:
        if pieces.size(one) + pieces.size(other) <= most:
            pieces.join(one, other)
    for one, other, most in limited_links:  # a short stretch between two others would be all edge
        smaller, larger = sorted((pieces.size(one), pieces.size(other)))
        if smaller < most / 2 and smaller + larger <= 2 * most:
            pieces.join(one, other)
    return pieces.roots()


def _links(samples: Sequence[ListedImage], images: Sequence[ImageFacts]) -> np.ndarray:
    """Find the [P, 2] pairs of images that show one scene, the surest first."""
    everything = np.arange(len(samples))
    features = np.concatenate([_features(thumbnails(images, chunk)) for chunk in chunks(everything)])
    near = near_pairs(features, np.sqrt(2 - 2 * ALIKE), COMPARISONS // len(samples))
    near_likeness = _likeness(images, near, 0)

    order = np.array(sorted(range(len(samples)), key=lambda index: _in_natural_order(samples[index].name)))
    in_a_row = np.column_stack([order[:-1], order[1:]])
    row_likeness = _likeness(images, in_a_row, MOST_SHIFT)

    is_link = np.concatenate([near_likeness >= ALIKE, row_likeness >= ALIKE_IN_A_ROW])
    pairs, likeness = np.concatenate([near, in_a_row])[is_link], np.concatenate([near_likeness, row_likeness])[is_link]
    return np.concatenate([named_alike(samples), pairs[np.argsort(-likeness, kind="stable")]])


def _in_natural_order(name: str) -> str:
    """Make a key by which frame_9 comes before frame_10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def _features(pictures: np.ndarray) -> np.ndarray:
    """Give a unit vector of the coarser detail of each thumbnail; a flat one gets a random direction."""
    features = spectrum(without_shading(pictures)).reshape(-1, FREQUENCIES**2)
    features += np.random.default_rng(0).standard_normal(features.shape, np.float32)
    return features / np.linalg.norm(features, axis=1, keepdims=True)


def _likeness(images: Sequence[ImageFacts], pairs: np.ndarray, most_shift: int) -> np.ndarray:
    """Correlate the detail of each pair's thumbnails, at the best of all shifts up to `most_shift` cells."""
    side, best = THUMBNAIL_SIDE, []
    parts = [slice(max(0, shift), side + min(0, shift)) for shift in range(-most_shift, most_shift + 1)]
    overlaps = list(zip(parts, reversed(parts), strict=True))
    for chunk in chunks(pairs):
        # With the pairs last, each sum runs over long rows.
        first, second = (without_shading(thumbnails(images, column)).transpose(1, 2, 0).copy() for column in chunk.T)
        correlations = []
        for (rows, other_rows), (columns, other_columns) in product(overlaps, repeat=2):
            one, other = first[rows, columns], second[other_rows, other_columns]
            shared, own, others = (np.einsum("yxp,yxp->p", a, b) for a, b in ((one, other), (one, one), (other, other)))
            correlations.append(shared / np.sqrt((own + FLAT) * (others + FLAT)))
        best.append(np.max(correlations, axis=0))
    return np.concatenate(best)
