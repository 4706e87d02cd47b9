"""Which images are copies of one photo: identical, resized, recompressed, recoloured, flipped, turned, or named so.

A copy shows the same picture, and has its boxes in the same places. Photos that only look alike, such as X-rays or
circuit boards of one design, have other boxes.
"""

import re
from collections.abc import Sequence

import numpy as np

from data_utils.components import connected_components, pairs_with_equal_keys
from data_utils.discovery.listing import ListedImage
from data_utils.discovery.paths import stem_of
from data_utils.images.decoding import ImageFacts
from data_utils.thumbnails import CELLS, FREQUENCIES, chunks, near_pairs, spectrum, thumbnails, without_shading

FEATURE_RADIUS = 0.45  # images whose features are closer than this have their thumbnails compared
LEAST_CONTRAST = 2  # grey levels; a thumbnail that is flatter than this could be anything
SIMILAR = 0.25  # the most that a recoloured copy differs by, as a share of the contrast
SHARED_DETAIL = 0.95  # the least correlation without the shading; one object before other backgrounds reaches 0.9
MOST_LOOKALIKES = 8  # more may be frames of a fixed scene, and are copies only if their boxes agree
MOST_COPIES = 60  # of one photo; Roboflow makes up to 50
BOX_TOLERANCE = 0.008  # of the image's side
REDRAWN_IOU = 0.5  # between the boxes that two people draw around one object
MOST_BOXES = 16  # of an image, the largest, are looked for in the other

_CHANGES = (
    "aug(ment(ed|ation)?)?|[hv]?flip(ped)?|mirror(ed)?|rot(ated?)?|crop(ped)?|shear(ed)?|zoom(ed)?|resized|letterbox(ed)?"
    "|blur(red)?|noise|noisy|bright(ness)?|contrast|copy"
)
_CHANGED = re.compile(rf"^({_CHANGES})[_-](\d+[_-])?|[_. -]{{1,3}}({_CHANGES})({_CHANGES}|deg|[_ ()\d-])*$", re.I)
_ROBOFLOW = re.compile(r"(_(jpe?g|png|bmp|webp|tiff?))?\.rf\.[0-9a-z]+", re.IGNORECASE)


def upload_name(sample: ListedImage) -> str | None:
    """Give the stem of the file that Roboflow made an image from. Different photos may have been uploaded under it."""
    return _ROBOFLOW.sub("", stem_of(sample.image)) if sample.image and ".rf." in sample.image else None


def named_alike(samples: Sequence[ListedImage]) -> np.ndarray:
    """Pair the images whose names suggest one source, such as a_aug1 and a_aug2, or those that Roboflow made of a."""
    stems = [stem_of(sample.image or "") for sample in samples]
    sources = [_CHANGED.sub("", upload_name(sample) or stem) for sample, stem in zip(samples, stems, strict=True)]
    changed = {source for source, stem in zip(sources, stems, strict=True) if source != stem}
    keys = (source if source in changed else index for index, source in enumerate(sources))
    return pairs_with_equal_keys(keys, MOST_COPIES)


def copy_groups(samples: Sequence[ListedImage], images: Sequence[ImageFacts], any_boxes: bool = False) -> np.ndarray:
    """Number the N images, with the same number for the copies of one photo.

    With `any_boxes`, the same picture is a copy whatever its boxes. That suits a new split, where a mistake costs
    nothing, and not leaving images out of training.
    """
    identical = pairs_with_equal_keys(image.pixel_hash for image in images)
    certain = connected_components(len(samples), np.concatenate([identical, _named_as_copies(samples)]))
    distinct = np.delete(np.arange(len(samples)), identical[:, 1])
    features = np.concatenate([_features(thumbnails(images, chunk)) for chunk in chunks(distinct)])
    pairs = distinct[near_pairs(features, FEATURE_RADIUS)]
    if not len(pairs):
        return certain
    # In a fixed scene, a thumbnail has many close neighbours. Its copy is rather the one with the same boxes.
    alike = np.unique(pairs)
    boxes = {index: _centred_boxes(samples[index], images[index]) for index in alike.tolist()}
    layouts = {index: np.sort(abs(own), axis=None) for index, own in boxes.items()}  # no flip or turn changes these
    outlines = np.array([_outline(layout) for layout in layouts.values()], dtype=np.float32)
    pairs = np.unique(np.concatenate([pairs, alike[near_pairs(outlines, 3 * BOX_TOLERANCE)]]), axis=0)
    compared = [_compare(*(thumbnails(images, side) for side in chunk.T)) for chunk in chunks(pairs)]
    similar, equal = np.hstack(compared)
    pairs, equal = pairs[similar], equal[similar]

    same_boxes = np.array([_agree(layouts[one], layouts[other]) for one, other in pairs.tolist()], dtype=bool)
    kept = same_boxes.copy()
    for place in np.flatnonzero(equal & ~same_boxes):
        one, other = pairs[place].tolist()
        is_unlabelled = samples[one].objects is None or samples[other].objects is None
        kept[place] = any_boxes or is_unlabelled or _are_redrawn(boxes[one], boxes[other])

    # The larger a group gets, the more it takes to stay in it: a scene in which nothing moves is not one photo.
    pairs, photos = certain[pairs], np.unique(certain)
    for most, evidence in ((MOST_LOOKALIKES, same_boxes), (MOST_COPIES, equal), (MOST_COPIES, False)):
        groups = connected_components(len(samples), pairs[kept])
        sizes = np.bincount(groups[photos], minlength=len(samples))[groups[pairs[:, 0]]]
        kept &= (sizes <= min(most, max(4, len(photos) // 2))) | evidence
    return connected_components(len(samples), pairs[kept])[certain]


def _named_as_copies(samples: Sequence[ListedImage]) -> np.ndarray:
    """Pair a_flipped with a. Without an a, the name proves nothing: leaf_rot_1 may well show a rotten leaf."""
    stems = [stem_of(sample.image or "") for sample in samples]
    originals = [_CHANGED.sub("", stem) for stem in stems]
    copied = {original for original, stem in zip(originals, stems, strict=True) if original != stem}.intersection(stems)
    keys = (original if original in copied else index for index, original in enumerate(originals))
    return pairs_with_equal_keys(keys if copied else (), MOST_COPIES)


def _features(pictures: np.ndarray) -> np.ndarray:
    """Describe pictures as [N, F] unit vectors.

    A flip changes only the signs of a cosine transform, and a quarter turn transposes it.
    """
    energy = abs(spectrum(pictures))
    rows, columns = (index[1:] for index in np.triu_indices(FREQUENCIES))  # without the mean brightness
    # Photos have most of their energy at the lowest frequencies, which would otherwise make them all look alike.
    features = (energy[:, rows, columns] + energy[:, columns, rows]) * np.hypot(rows, columns).astype(np.float32)
    features -= features.mean(axis=1, keepdims=True)
    return features / (np.linalg.norm(features, axis=1, keepdims=True) + 1)


def _compare(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Tell whether pairs of thumbnails are similar, and whether equal, once turned and toned alike. Returns [2, P]."""
    count, cells = len(first), CELLS
    first, second = (one - one.mean(axis=(1, 2), keepdims=True) for one in (first, second))
    slopes = np.hypot(*np.gradient(first, axis=(1, 2))).reshape(count, cells)
    turns = [np.rot90(side, quarter, (1, 2)) for side in (second, second[:, ::-1]) for quarter in range(4)]
    first, turned = first.reshape(count, cells), np.stack(turns, axis=1).reshape(count, 8, cells)
    second = turned[np.arange(count), (turned @ first[..., None])[..., 0].argmax(axis=1)]
    contrast = np.minimum(first.std(axis=1), second.std(axis=1))

    # A cubic covers brightness, contrast and gamma, and roughly the clipping of highlights.
    powers = np.polynomial.polynomial.polyvander(second / (second.std(axis=1, keepdims=True) + 1e-3), 3)
    normal = powers.transpose(0, 2, 1)
    tones = np.linalg.solve(normal @ powers + 1e-3 * np.eye(4), normal @ first[..., None])
    rest = abs(first - (powers @ tones)[..., 0])
    similar = (contrast >= LEAST_CONTRAST) & (np.sqrt((rest**2).mean(axis=1)) <= SIMILAR * first.std(axis=1))
    one, other = without_shading(first), without_shading(second)
    similar &= (one * other).sum(axis=1) >= SHARED_DETAIL * np.linalg.norm(one, axis=1) * np.linalg.norm(other, axis=1)
    # Resizing errs most at edges. Beyond that, no cell may stand out from the usual difference.
    return np.stack([similar, (rest - 0.15 * slopes).max(axis=1) <= 2.5 + 8 * np.median(rest, axis=1)])


def _centred_boxes(sample: ListedImage, image: ImageFacts) -> np.ndarray:
    """Give the [G, 4] boxes in fractions of the image's sides, from its middle."""
    boxes = np.array(sample.boxes).reshape(-1, 4)
    return boxes / (1 if sample.in_fractions else (image.width, image.height) * 2) - 0.5


def _outline(layout: np.ndarray) -> list[float]:
    """Describe a layout of boxes, with the same number of values for any layout."""
    return [len(layout), *(layout[np.arange(8) * len(layout) // 8] if len(layout) else [0] * 8)]


def _agree(one: np.ndarray, other: np.ndarray) -> bool:
    return 0 < len(one) == len(other) and bool((abs(one - other) <= BOX_TOLERANCE).all())


def _are_redrawn(one: np.ndarray, other: np.ndarray) -> bool:
    """Tell whether, under some flip or quarter turn, more than half of one image's boxes overlap one of the other's."""
    if not (len(one) and len(other)):
        return len(one) == len(other)
    fewer, more = (np.sort(boxes.reshape(-1, 2, 2), axis=1) for boxes in sorted((one, other), key=len))  # two corners
    signs = ((1, 1), (1, -1), (-1, 1), (-1, -1))
    turned = np.sort([corners * sign for corners in (more, more[..., ::-1]) for sign in signs], axis=2)[:, None]
    fewer = fewer[np.argsort(-_areas(fewer))[:MOST_BOXES], None]  # [G, 1, 2, 2], against [8, 1, G', 2, 2]
    shared = np.minimum(fewer[..., 1, :], turned[..., 1, :]) - np.maximum(fewer[..., 0, :], turned[..., 0, :])
    overlap = shared.clip(0).prod(axis=-1)
    is_match = overlap > REDRAWN_IOU * (_areas(fewer) + _areas(turned) - overlap)
    return bool(is_match.any(axis=2).mean(axis=1).max() > 0.5)


def _areas(corners: np.ndarray) -> np.ndarray:
    return (corners[..., 1, :] - corners[..., 0, :]).prod(axis=-1)
