"""Which format a data set is read in, and what becomes of labels in the others."""

import re
from collections.abc import Sequence

from data_utils.discovery.listing import ListedImage, Listing
from data_utils.discovery.paths import fold, name_of, stem_of, suffix_of
from data_utils.discovery.split_folders import mention_in
from data_utils.discovery.split_lists import assign_splits
from data_utils.discovery.tree import Tree
from data_utils.errors import UserError
from data_utils.formats import yolo
from data_utils.formats.class_numbers import Hints
from data_utils.formats.data_yaml import SUFFIXES as YAML
from data_utils.formats.supported import FORMATS, SUFFIXES, VOC, WHAT_IS_READ, YOLO, Format, claim
from data_utils.io.files import MAX_LIST_BYTES
from data_utils.problems import count, some

NEARLY = 0.9
_IMAGE_NAME = re.compile(r'(?i)(?<![^/\\",;\t\n\'>])([^/\\",;\t\n\'>]{1,255}?)\.(?:jpe?g|png|webp|bmp|tiff?)')


def read_labels(tree: Tree, hints: Hints, file: str | None, unlabelled_as_background: bool) -> Listing:
    """Read the samples of `file` if one is given, and otherwise of the format that has labels for most images."""
    if file:
        listing = _read_file(tree, hints, file)
        may_be_background = unlabelled_as_background or listing.format == YOLO.name
        has_unlabelled = any(sample.source is None for sample in listing.samples)
        others = _read_all(tree, hints) if may_be_background and has_unlabelled else []
    else:
        listing, *others = _best_first(_read_all(tree, hints) or [_refuse(tree, hints)], tree)
    if listing.refusal:
        raise UserError(listing.refusal)
    if tree.passed_over:
        listing.notes.append(f"Passed over, as a program's output: {some(tree.passed_over)}")
    held_out = {} if file else _adopt(listing, others)
    _protect(listing, others, tree)

    named = hints.data_yaml.splits(listing, tree) if hints.data_yaml else {}
    if hints.data_yaml and listing.format == YOLO.name:
        listing.splits = named
        hints.data_yaml.refuse_missing(listing)
    assign_splits(listing, tree, named, held_out, listing.format == VOC.name and not unlabelled_as_background)
    if listing.format == YOLO.name:
        yolo.mark_background(listing)
    return listing


def _read(format: Format, tree: Tree, sources: list[str], hints: Hints) -> Listing:
    listing = format.read(tree, sources, hints)
    listing.format, listing.is_devkit = format.name, tree.is_devkit
    return listing


def _read_all(tree: Tree, hints: Hints) -> list[Listing]:
    return [_read(format, tree, files, hints) for format, files in claim(tree, tree.files(*sorted(SUFFIXES))).items()]


def _read_file(tree: Tree, hints: Hints, file: str) -> Listing:
    if suffix_of(file) in YAML:
        sources = YOLO.find(tree, tree.files(*YOLO.suffixes))
        return _read(YOLO, tree, sources, hints) if sources else _refuse(tree, hints, "YOLO labels")
    # A file that no format claims goes to the usual one for its suffix, which says what it lacks.
    usual = [format for format in FORMATS if suffix_of(file) in format.suffixes and not format.per_image]
    claimed = claim(tree, [file])
    format = next(iter(claimed), usual[0])
    if format.per_image:
        raise UserError(f"{tree.root / file} holds one image's labels; give its folder as --data-path.")
    listing = _read(format, tree, [file], hints)
    if not claimed and (listing.refusal or not listing.samples):
        raise UserError(f"{listing.refusal or f'{tree.root / file} holds no labels'}. {WHAT_IS_READ}")
    if not listing.splits and (mention := mention_in(name_of(file).rpartition(".")[0])):  # --data-path pets_test.json
        listing.splits = {
            "val" if mention.split == "eval" else mention.split: [sample for sample in listing.samples if sample.source]
        }
    return listing


def _refuse(tree: Tree, hints: Hints, what: str = "labels that can be read") -> Listing:
    if hints.data_yaml_error:
        raise hints.data_yaml_error
    lines = [f"Found {count(len(tree.images), 'image')}, but no {what}, in {tree.root}."]
    lines += hints.data_yaml.notes if hints.data_yaml else []
    if unknown := tree.files(".json", ".jsonl", ".xml", ".csv", ".xlsx")[:3]:
        lines.append(f"Not in a known format: {', '.join(unknown)}.")
    raise UserError("\n".join([*lines, f"--data-path is the folder that holds both images and labels. {WHAT_IS_READ}"]))


def _best_first(listings: list[Listing], tree: Tree) -> list[Listing]:
    """Rank the formats. Of those that label the most images, or nearly, the first that has its images wins."""
    if len(listings) == 1:
        return listings

    def coverage(listing: Listing) -> tuple[float, float]:
        """Count the images with boxes, and those with an annotation. A broken file for many beats a few strays."""
        usable = [s for s in listing.samples if s.image and s.source and (listing.refusal or not s.error)]
        least = len(tree.images) / 2 if listing.unreadable else 0
        return max(least, sum(bool(s.objects or s.error) for s in usable)), max(least, len(usable))

    def rank(listing: Listing) -> tuple[bool, ...]:
        own, orphans = coverage(listing), sum(sample.image is None for sample in listing.samples)
        is_close = any(count >= NEARLY * best > 0 for count, best in zip(own, most, strict=True))
        return not is_close, bool(listing.refusal), orphans > own[1]

    most = [max(column) for column in zip(*map(coverage, listings), strict=True)]
    return sorted(listings, key=rank)


def _adopt(listing: Listing, others: Sequence[Listing]) -> dict[ListedImage, str]:
    """Give images without labels those that another format has. Returns those that it has in val or test."""
    held_out: dict[ListedImage, str] = {}
    for other in others:
        places = {sample.image: place for place, sample in enumerate(listing.samples)}
        splits = {s: name for name, samples in other.splits.items() if name in ("val", "test") for s in samples}
        adopted, differing = [], 0
        for sample in (s for s in other.samples if s.image and s.objects and not s.error):
            if sample.image not in places:
                places[sample.image] = len(listing.samples)
                listing.samples.append(ListedImage(sample.tree, sample.image))
            own = listing.samples[places[sample.image]]
            if sample in splits:
                held_out[own] = splits[sample]
            if own.source is None:
                own.take_labels(sample)
                adopted.append(own)
            elif not own.objects and not own.error:
                own.error = f"has no object for {own.image}, but {sample.source} has; remove the one that is wrong"
            elif own.objects:
                differing += sorted(raw[0] for raw in own.objects) != sorted(raw[0] for raw in sample.objects or ())
        if adopted:
            note = f"{count(len(adopted), 'image')} with {other.format} labels only, which are read too"
            listing.notes.append(f"{note} ({some(list(dict.fromkeys(sample.file for sample in adopted)))})")
        source = next((sample.source for sample in other.samples if sample.source), None)
        if source and (differing or not adopted):
            note = f"Read as {listing.format}; there are also {other.format} labels, such as {source}"
            if differing:
                note += f", with other objects in {count(differing, 'image')}"
            listing.notes.append(note)
    return held_out


def _protect(listing: Listing, others: Sequence[Listing], tree: Tree) -> None:
    """Mark the images that are still without labels, but have or may have some in a file that is not read."""
    if not (unlabelled := [sample for sample in listing.samples if sample.source is None]):
        return
    samples = [sample for other in (listing, *others) for sample in other.samples if sample.source]
    by_image = {sample.image: sample.source for sample in samples if sample.objects or sample.error}
    read = {sample.source for sample in samples if sample.image}
    by_stem = {fold(stem_of(path)): path for path in tree.files(".json", ".xml", ".txt") if path not in read}
    for path in tree.files(".json", ".xml", ".csv", ".tsv"):  # of a format that is not known, but it names images
        if path not in read and not tree.has_image_named(path):
            text = tree.head(path, MAX_LIST_BYTES).decode(errors="ignore")
            by_stem |= dict.fromkeys(map(fold, _IMAGE_NAME.findall(text)), path)
    broken = next((path for other in (listing, *others) for path in other.unreadable), None)
    for sample in unlabelled:
        sample.labelled_in = by_image.get(sample.image) or by_stem.get(fold(stem_of(sample.file))) or broken
