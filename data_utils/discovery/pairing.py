"""Which image an annotation file belongs to, in the formats that have one file per image."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from data_utils.discovery.listing import ListedImage, RawObject
from data_utils.discovery.paths import (
    PathIndex,
    fold,
    folder_of,
    is_image_folder,
    is_mask_folder,
    name_of,
    parts_of,
    split_of,
    stem_of,
)
from data_utils.discovery.tree import Tree
from data_utils.errors import BadFile
from data_utils.io.scan import scan

# Folders that say what kind of file they hold, not which files: images/train and labels/train are one place.
_KIND_FOLDER = re.compile(r"(jpeg|png)?(image|img)s?|ann(o|ot|otation)?s?|labels?|xmls?|txts?|jsons?")
_SPARE_NAME = re.compile(r"([ _-]+copy)?( ?\(\d+\))?$", re.IGNORECASE)  # as file managers name a second file


class Sidecar(NamedTuple):
    """What one image's annotation file says."""

    image_name: str
    size: list[float] | None
    objects: list[RawObject]


def read_sidecars(parse: Callable[[Path], Sidecar], tree: Tree, sources: Sequence[str]) -> list[ListedImage]:
    parsed = scan(tree.root, sources, parse)
    stated = {source: one[0] for source, one in parsed.items() if not isinstance(one, BadFile)}
    samples = pair(tree, sources, stated)
    for sample in samples:
        result = parsed.get(sample.source or "")
        if isinstance(result, BadFile):
            sample.error = result.cause
        elif result:
            _, sample.size, sample.objects = result
    return without_spare_files(samples, stated)


def without_spare_files(samples: Sequence[ListedImage], stated: Mapping[str, str]) -> list[ListedImage]:
    """Drop files that only repeat an image's annotation, such as a backup. Two that differ are an error."""
    first: dict[str | None, ListedImage] = {}
    spare = set()
    for sample in samples:
        if sample.image and (other := first.setdefault(sample.image, sample)) is not sample:
            if sample.repeats(other):
                spare.add(sample)
            else:
                cause = f"{other.file} and {sample.file} give other boxes for {sample.image}; keep one"
                sample.error, other.error = sample.error or cause, other.error or cause
    if orphans := [sample for sample in samples if sample.image is None and sample.objects]:
        by_stem = defaultdict(list)
        for sample in first.values():
            by_stem[fold(stem_of(sample.name))].append(sample)
        for orphan in orphans:
            stems = _SPARE_NAME.sub("", stem_of(orphan.file)), stem_of("/".join(parts_of(stated.get(orphan.file, ""))))
            if any(replace(orphan, error=None).repeats(other) for stem in stems for other in by_stem[fold(stem)]):
                spare.add(orphan)
    return [sample for sample in samples if sample not in spare]


def pair(tree: Tree, sources: Sequence[str], stated: Mapping[str, str]) -> list[ListedImage]:
    """Make a sample for each annotation file in `sources`, then one for each image that has none.

    Files pair by place and stem. The image name `stated` in a file is often stale, so it only breaks
    ties and serves as the last resort.
    """
    by_place = defaultdict(list)
    for image in tree.images:
        by_place[_place(folder_of(image)), fold(stem_of(image))].append(image)
    candidates = {}
    for source in sources:
        place, stem = _place(folder_of(source)), fold(stem_of(source))
        candidates[source] = by_place.get((place, stem)) or by_place.get((place, stem_of(stem)), [])  # or a.jpg.xml

    taken = {image for images in candidates.values() for image in images}
    in_step = {folder_of(source) for source, images in candidates.items() if images}
    free = PathIndex(image for image in tree.images if image not in taken)
    samples = []
    for source, images in candidates.items():
        if len(images) == 1:
            samples.append(ListedImage(tree, images[0], source))
            continue
        name = "".join(parts_of(stated.get(source, ""))[-1:])
        existing = tree.existing_image(stated.get(source, ""), source)
        if not images and existing and existing not in taken and fold(stem_of(existing)) == fold(stem_of(source)):
            samples.append(ListedImage(tree, existing, source))
            continue
        # Where a folder's other files found their images, a namesake elsewhere is some other picture.
        found = images or (free.find(source) if folder_of(source) not in in_step else [])
        found = found or [image for image in free.find(name) if split_of(image) in (split_of(source), None)]
        samples.append(_choose(tree, source, found, name))

    # An image that a file may belong to is not without labels, and must never pass for background.
    return samples + [sample for sample in unlabelled(tree, samples) if sample.image not in taken]


def unlabelled(tree: Tree, samples: Sequence[ListedImage]) -> list[ListedImage]:
    """Make samples for the images that `samples` leave over, but not for folders of previews or masks of the others."""
    used = {sample.image for sample in samples if sample.image}
    if not (rest := [image for image in tree.images if image not in used]):
        return []
    folders, stems = {folder_of(image) for image in used}, {stem_of(image) for image in used}
    drawn_on = tuple(f"{folder_of(path)}/" for path in tree.files(".jsonl") if name_of(path) == "detections.jsonl")

    def is_photo(image: str) -> bool:
        if is_mask_folder(folder_of(image)) or image.startswith(drawn_on):
            return False
        return bool(split_of(image)) or stem_of(image) not in stems

    return [ListedImage(tree, image) for image in rest if folder_of(image) in folders or is_photo(image)]


def _choose(tree: Tree, source: str, images: Sequence[str], stated: str) -> ListedImage:
    if len(images) > 1:
        images = [image for image in images if image.count("/") == source.count("/")] or images
        images = [image for image in images if stem_of(image) == stem_of(source)] or images
        images = [image for image in images if name_of(image) in (stated, stem_of(source))] or images
        images = [image for image in images if is_image_folder(folder_of(image))] or images
    if len(images) == 1:
        return ListedImage(tree, images[0], source)
    if images:
        return ListedImage(tree, None, source, error=f"could belong to {images[0]} or to {images[1]}; keep one of them")
    return ListedImage(tree, None, source, error=f"its image is missing ({stem_of(source)}.jpg, .png or the like)")


@lru_cache(maxsize=4096)
def _place(folder: str) -> str:
    return "/".join(part for part in fold(folder).split("/") if part and not _KIND_FOLDER.fullmatch(part))
