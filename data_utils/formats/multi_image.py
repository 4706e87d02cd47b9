"""What the formats with one file for many images share: finding each entry's image, and each file's split."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from data_utils.discovery.listing import ListedImage, Listing, RawObject
from data_utils.discovery.pairing import unlabelled
from data_utils.discovery.paths import (
    by_ending_note,
    fold,
    folder_of,
    is_as_written,
    is_image_folder,
    name_of,
    parts_of,
    split_named,
    split_of,
    stem_of,
    without_suffix,
)
from data_utils.discovery.split_folders import mention_in, splits_of
from data_utils.discovery.tree import Tree
from data_utils.errors import BadFile
from data_utils.io.scan import scan


class Entry(NamedTuple):
    """What a file says about one image."""

    name: str  # the image's path, as written
    objects: list[RawObject] | None  # None for a task that nobody has done yet
    size: Sequence[float] | None = None
    id: int | None = None
    error: str | None = None
    split: str | None = None
    in_fractions: bool = False


class Document(NamedTuple):
    entries: list[Entry]
    classes: Sequence[str] = ()
    category_ids: Mapping[str, int] | None = None
    notes: Sequence[str] = ()
    from_label_studio: bool = False  # which renames uploads, and states the stored size for upright boxes


def read_documents(parse: Callable[[Path], Document], tree: Tree, sources: list[str]) -> Listing:
    listing, finder = Listing([]), _ImageFinder(tree, sources)
    parsed, names = scan(tree.root, sources, parse), _split_names(tree, sources)
    without_split: list[ListedImage] = []
    for source in sorted(sources, key=lambda source: names[source] != "train"):
        result = parsed.pop(source)
        if isinstance(result, BadFile):
            listing.unreadable.append(source)
            listing.refusal = str(result) if len(sources) == 1 else None  # there is nothing to go on with
            found = [(names[source], ListedImage(tree, None, source, error=result.cause))]
        else:
            document = Document(*result)
            listing.classes = list(dict.fromkeys([*listing.classes, *document.classes]))
            listing.notes += [f"{source}: {note}" for note in document.notes]
            if document.category_ids is not None:
                listing.category_ids[tree.prefix + source] = dict(document.category_ids)
            if len(document.entries) == 1 and (own := finder.namesake(source)):  # the name inside may be stale
                document, names[source] = (
                    document._replace(entries=[Entry(own, *document.entries[0][1:])]),
                    split_of(source),
                )
            entries = (one._replace(split=one.split or names[source]) for one in starmap(Entry, document.entries))
            labelled = (entry for entry in entries if entry.objects is not None)
            found = [(entry.split, finder.sample(source, entry, document.from_label_studio)) for entry in labelled]
        for split, sample in found:
            (listing.splits.setdefault(split, []) if split else without_split).append(sample)

    listing.splits = {name: _without_repeats(samples) for name, samples in listing.splits.items()}
    listing.samples = [sample for samples in listing.splits.values() for sample in samples]
    _share_objects(listing.samples)
    in_splits = {sample.image for sample in listing.samples if sample.image}
    # Beside files for the splits, a file without one is that which they were cut from, as a rule.
    listing.samples += _without_repeats([sample for sample in without_split if sample.image not in in_splits])
    listing.notes += by_ending_note(finder.by_ending)
    for sample in unlabelled(tree, listing.samples):
        listing.samples.append(sample)
        if (split := split_of(sample.file)) in listing.splits:
            listing.splits[split].append(sample)
    return listing


def _split_names(tree: Tree, sources: list[str]) -> dict[str, str | None]:
    """Find each file's split, in its own name or its folder's. A file that is named after its image says nothing."""
    stems = {source: name_of(source).rpartition(".")[0].removeprefix("instances_") for source in sources}
    plain = {source: split_named(stem) or split_of(source) for source, stem in stems.items()}
    worded = [source for source in sources if plain[source] or not tree.has_image_named(source)]
    mentions = {source: one for source in worded if (one := mention_in(plain[source] or stems[source]))}
    splits = splits_of(mentions, any_partner=True)
    names, taken = {}, set(map(split_named, stems.values()))
    for source, stem in stems.items():
        is_cocos_subset = name_of(source).startswith("instances_") and stem != "default" and len(sources) > 1
        mention = mentions.get(source)
        if plain[source]:
            names[source] = plain[source]
        elif mention and mention.split in taken:  # train_small.json, beside train.json
            names[source] = stem
        elif len(sources) == 1 and mention and mention.split in ("train", "val"):
            names[source] = mention.split
        else:
            names[source] = splits.get(source, stem if is_cocos_subset else None)
    return names


class _ImageFinder:
    def __init__(self, tree: Tree, sources: Sequence[str]) -> None:
        self.tree = tree
        self.labelled_folders = set(map(folder_of, sources)) & set(map(folder_of, tree.images))
        self.splits_with_folders = set(map(split_of, tree.images))
        self.by_ending: list[tuple[str, str]] = []

    def namesake(self, source: str) -> str | None:
        """Find the image beside a file that has its stem."""
        return self._by_place.get(without_suffix(source))

    @cached_property
    def _by_place(self) -> dict[str, str]:
        return {without_suffix(image): image for image in self.tree.images}

    def sample(self, source: str, entry: Entry, from_label_studio: bool) -> ListedImage:
        found = self._candidates(source, entry.name, entry.split, from_label_studio)
        sample = ListedImage(self.tree, None, source, entry.objects, entry.size, entry.id, entry.error)
        sample.shares_source, sample.in_fractions, sample.upright = True, entry.in_fractions, from_label_studio
        if len(found) == 1:
            sample.image = found[0]
        else:
            sample.error = f"its image {entry.name} " + (
                f"could be {found[0]} or {found[1]}" if found else "is missing"
            )
        return sample

    def _candidates(self, source: str, written: str, split: str | None, from_label_studio: bool) -> list[str]:
        folder = folder_of(source)
        is_beside = folder in self.labelled_folders and (folder or not split)
        if existing := self.tree.existing_image(
            f"./{written}" if is_beside and written == name_of(written) else written, source
        ):
            return [existing]
        found = self.tree.index.find(written) or self.tree.index.find(unquote(written))
        if is_beside and len(parts_of(written)) == 1:  # a namesake beside another label file is that file's
            found = [
                image for image in found if folder_of(image) == folder or folder_of(image) not in self.labelled_folders
            ]
        if not found and from_label_studio:
            stem = stem_of("/".join(parts_of(unquote(written))))
            found = self._uploads.get(_as_uploaded(stem)) or self._uploads.get(_as_uploaded(stem, "-"), [])
        if split and split in self.splits_with_folders and not split_of("/".join(parts_of(written))):
            found = [image for image in found if split_of(image) in (split, None)]
        if len(found) > 1:
            found = _nearest(found, source, split)
        if len(found) == 1 and not is_as_written(found[0], written):
            self.by_ending.append((written, found[0]))
        return found

    @cached_property
    def _uploads(self) -> dict[str, list[str]]:
        by_name = defaultdict(list)
        for image in self.tree.images:
            by_name[_as_uploaded(stem_of(image), "__")].append(image)
        return by_name


def _as_uploaded(stem: str, after_hash: str | None = None) -> str:
    """Reduce a stem as Label Studio does: it drops odd characters, and adds a hash on upload and on export."""
    stem = re.sub(rf"^[0-9a-f]{{8}}{after_hash}", "", stem) if after_hash else stem
    return re.sub(r"[^-\w.]", "", fold(stem).strip().replace(" ", "_"))


def _nearest(images: list[str], source: str, split: str | None) -> list[str]:
    """Choose, of images with one name, those whose folders have most in common with the annotation file's path."""
    words = {*re.split(r"[/_.]", source), *folder_of(source).split("/"), split}
    by_score = defaultdict(list)
    for image in images:
        folders = parts_of(folder_of(image))
        shared = sum(folder in words for folder in folders) + (split is not None and split_of(image) == split)
        by_score[shared, folder_of(image) == folder_of(source), is_image_folder(folder_of(image))].append(image)
    return by_score[max(by_score)]


def _without_repeats(samples: list[ListedImage]) -> list[ListedImage]:
    """Drop entries that repeat an image's boxes. With other boxes they are an error, since either may be right."""
    first: dict[str, ListedImage] = {}
    kept = []
    for sample in samples:
        if sample.image and (other := first.setdefault(sample.image, sample)) is not sample:
            if sample.repeats(other):
                continue
            advice = "" if other.source == sample.source else "; give one of the two as --data-path"
            sample.error = f"has an entry for {sample.image}, which {other.source} has already with other boxes{advice}"
            other.error = f"has an entry for {sample.image}, which {sample.source} has again"
        kept.append(sample)
    return kept


def _share_objects(samples: list[ListedImage]) -> None:
    """Give an image all its boxes in each split, where a table was split by its rows and not by its images."""
    first: dict[tuple[str | None, str | None], ListedImage] = {}
    for sample in samples:
        if sample.image and (other := first.setdefault((sample.source, sample.image), sample)) is not sample:
            assert isinstance(other.objects, list)
            other.objects += sample.objects or ()
            sample.objects = other.objects
