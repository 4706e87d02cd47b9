"""Keeping training, validation and test images apart: making a split, and finding what given splits share."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from data_utils.discovery.listing import ListedImage
from data_utils.discovery.split_lists import NO_SPLITS
from data_utils.duplicates import copy_groups, upload_name
from data_utils.errors import UserError
from data_utils.image_set import ImageSet
from data_utils.images.decoding import ImageFacts
from data_utils.problems import Kind, Problem
from data_utils.reader import Dataset, Reader
from data_utils.scenes import scene_groups

SideBefore = Callable[[ListedImage, ImageFacts], str | None]
TOLERATED_SHARES = (0.5, 1.75)  # of the wanted size of the validation split, where each scene draws its own lot
FINE_TUNING = 2048  # the last so many validation images are chosen so that the total comes out right


@dataclass(eq=False)
class Scene:
    """Holds images that go to one side together."""

    samples: list[ListedImage]
    lot: float  # from 0 to 1; the lowest go to validation
    labels: set[int]  # of the objects that it has to learn from
    side: str | None  # if that is settled already


def divide(
    reader: Reader,
    samples: Sequence[ListedImage],
    rate: float,
    seed: int,
    before: SideBefore | None = None,
    exact: bool = False,
) -> tuple[dict[str, list[ListedImage]], Dataset]:
    """Split the usable samples into "train" and "val", with copies and scenes on one side; and build both.

    Each scene draws its own lot, from its content and the seed, so it keeps its side whatever is added or removed. The
    price is that val gets only about `rate` of the images, unless `exact` asks for that share. A side that a photo had
    `before` comes first.
    """
    usable: list[ListedImage] = []
    whole = reader.assemble({NO_SPLITS: samples}, usable)
    reader.refuse_errors(whole)
    images = list(reader.decode(usable).values())
    if len({image.pixel_hash for image in images}) < 2:
        lines = [f"{reader.settings.where} needs two different labelled images to be split.", *whole.notes()]
        raise UserError("\n  ".join(lines))
    scenes = sorted(_scenes(usable, images, whole.splits[NO_SPLITS], seed, before), key=lambda scene: scene.lot)

    # Whatever the lots, training gets objects, and each class that has several scenes. Validation gets objects too.
    showing = [scene for scene in scenes if scene.labels] or scenes
    by_label = defaultdict(list)
    for scene in scenes:
        for label in scene.labels:
            by_label[label].append(scene)
    needed = [showing, *(own for own in by_label.values() if len(own) > 1)]
    val = _validation_scenes(scenes, rate, exact)
    while lacking := [own for own in needed if val.issuperset(own)]:
        for own in lacking:
            max(own, key=lambda scene: (scene.side is None, scene.lot)).side = "train"
        val = _validation_scenes(scenes, rate, exact)
    kept = next(scene for scene in reversed(showing) if scene not in val)
    others = [scene for scene in (showing if len(showing) > 1 else scenes) if scene is not kept]
    if val.isdisjoint(others):
        kept.side = "train"
        min(others, key=lambda scene: (scene.side == "train", len(scene.samples))).side = "val"
        val = _validation_scenes(scenes, rate, exact)

    held_out = {sample for scene in val for sample in scene.samples}
    in_val = np.array([sample in held_out for sample in usable])
    indices = {"train": np.flatnonzero(~in_val).tolist(), "val": np.flatnonzero(in_val).tolist()}
    sides = {side: [usable[index] for index in own] for side, own in indices.items()}
    return sides, replace(whole, splits={side: whole.splits[NO_SPLITS].subset(own) for side, own in indices.items()})


def _scenes(
    samples: Sequence[ListedImage],
    images: Sequence[ImageFacts],
    labelled: ImageSet,
    seed: int,
    before: SideBefore | None,
) -> list[Scene]:
    """Group the samples. A scene that an earlier run had on both sides stays parted as it was."""
    photos = copy_groups(samples, images, any_boxes=True)
    shows = labelled.labels_by_image
    numbers = scene_groups(samples, images, photos, shows)
    if len(np.unique(numbers)) < 2:  # all are copies of one photo
        photos = numbers = np.array([image.pixel_hash for image in images], dtype=np.uint64)
    groups = list(zip(photos.tolist(), numbers.tolist(), strict=True))
    photo_sides: dict[int, str] = {}
    scene_sides: dict[int, str] = {}
    if before:
        sides = list(map(before, samples, images))
        for side in ("val", "train"):  # what has been trained on wins
            for (photo, scene), own in zip(groups, sides, strict=True):
                if own == side:
                    photo_sides[photo] = scene_sides[scene] = side

    members = defaultdict(list)
    for index, (photo, scene) in enumerate(groups):
        members[scene, photo_sides.get(photo) or scene_sides.get(scene)].append(index)
    labels = defaultdict(list)
    for index, label in shows.tolist():
        labels[index].append(label)
    return [
        Scene([samples[i] for i in own], _lot(own, samples, images, seed), {k for i in own for k in labels[i]}, side)
        for (_, side), own in members.items()
    ]


def _lot(indices: Sequence[int], samples: Sequence[ListedImage], images: Sequence[ImageFacts], seed: int) -> float:
    """Draw a number from 0 to 1. The likely original draws it, so that new copies do not move a photo."""

    def originality(index: int) -> tuple[object, ...]:
        return -images[index].width * images[index].height, len(samples[index].name), samples[index].name

    first = min(indices, key=originality) if len(indices) > 1 else indices[0]
    return int.from_bytes(hashlib.sha256(f"{seed} {images[first].file_hash}".encode()).digest()[:6], "big") / 2**48


def _validation_scenes(scenes: Sequence[Scene], rate: float, exact: bool) -> set[Scene]:
    """Choose those whose lots are below `rate`; or, if that misses the share, those that come closest to it."""

    def size(some: Sequence[Scene]) -> int:
        return sum(len(scene.samples) for scene in some)

    settled, free = ([scene for scene in scenes if scene.side == side] for side in ("val", None))
    drawn, wanted = [scene for scene in free if scene.lot < rate], round(rate * size(scenes), 6)
    least, most = TOLERATED_SHARES
    if exact or not least * wanted <= size(settled) + size(drawn) <= most * wanted:
        drawn = _closest_to(int(wanted) - size(settled), free)
    return {*settled, *drawn}


def _closest_to(total: int, scenes: Sequence[Scene]) -> list[Scene]:
    """Choose scenes that have `total` images together, or as nearly as can be, from as few of the first as it takes."""
    chosen, candidates = [], []
    for scene in scenes:
        if total > FINE_TUNING and len(scene.samples) <= total:
            chosen.append(scene)
            total -= len(scene.samples)
        else:
            candidates.append(scene)
    if total <= 0:
        return chosen
    # Subset sum: bit n of `sums[k]` says that some of the first k candidates have n images together.
    sums, in_reach = [1], (1 << 2 * total) - 1
    while len(sums) <= len(candidates) and not sums[-1] >> total & 1:
        sums.append((sums[-1] | sums[-1] << len(candidates[len(sums) - 1].samples)) & in_reach)
    rest = min((n for n in range(2 * total) if sums[-1] >> n & 1), key=lambda n: abs(n - total))
    for place in reversed(range(len(sums) - 1)):
        if not sums[place] >> rest & 1:
            chosen.append(candidates[place])
            rest -= len(candidates[place].samples)
    return chosen


def leaks(
    reader: Reader, train: Sequence[ListedImage], held_out: Mapping[Kind, Sequence[ListedImage]]
) -> dict[ListedImage, Problem]:
    """Find the training images that are copies of held-out ones, or are those very images."""
    if not any(held_out.values()):
        return {}
    images = reader.decode(train)
    for kind, samples in held_out.items():  # test images are kept from training, labelled or not
        images |= reader.decode(samples, unlabelled_too=kind is Kind.IN_TEST)
    groups = _copy_groups(images)
    found = {}
    for kind, samples in reversed(list(held_out.items())):
        for own, other in _with_copy_in(train, samples, groups):
            found[own] = Problem(kind, own.name, "" if other.name == own.name else other.name)
    return found


def namesakes(train: Sequence[ListedImage], held_out: Sequence[ListedImage]) -> list[Problem]:
    """Find the training images that may be cropped or rotated copies of held-out ones, by Roboflow's names."""
    uploads = {name: sample for sample in held_out if (name := upload_name(sample))}
    pairs = ((sample, uploads.get(upload_name(sample) or "")) for sample in train) if uploads else ()
    return [Problem(Kind.NAMESAKE, own.name, other.name) for own, other in pairs if other and other is not own]


def shared_images(
    reader: Reader, splits: Mapping[str, Sequence[ListedImage]]
) -> dict[tuple[str, str], list[tuple[ListedImage, ListedImage]]]:
    """List, for each two splits that should have nothing in common, the first's images with a copy in the second."""
    groups = _copy_groups(reader.decode(dict.fromkeys(sample for samples in splits.values() for sample in samples)))
    shared = {}
    for first, second in combinations(splits, 2):
        if {first, second} not in ({"train", "trainval"}, {"val", "trainval"}):
            shared[first, second] = _with_copy_in(splits[first], splits[second], groups)
    return {names: pairs for names, pairs in shared.items() if pairs}


def _copy_groups(images: Mapping[ListedImage, ImageFacts]) -> dict[ListedImage, int]:
    return dict(zip(images, copy_groups(list(images), list(images.values())).tolist(), strict=True))


def _with_copy_in(
    samples: Sequence[ListedImage], others: Sequence[ListedImage], groups: Mapping[ListedImage, int]
) -> list[tuple[ListedImage, ListedImage]]:
    there = {groups[other]: other for other in others if other in groups}
    return [(sample, there[groups[sample]]) for sample in samples if groups.get(sample) in there]
