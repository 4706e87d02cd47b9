"""Several data sets as one: joining their splits, and letting later labels correct earlier ones."""

from collections import defaultdict
from collections.abc import Mapping

from data_utils.discovery.listing import ListedImage, Listing
from data_utils.discovery.paths import split_named
from data_utils.discovery.split_lists import NO_SPLITS, UNLISTED, training_split
from data_utils.images.decoding import ImageFacts
from data_utils.labelling import Labelling
from data_utils.problems import some


def align_splits(listings: dict[str, Listing]) -> None:
    """Put what each data set would be trained on alone into the training splits of the whole, whatever it is called."""
    for name, listing in listings.items():  # --data-path pets/train pets/test
        if list(listing.splits) == [NO_SPLITS] and (split := split_named(name)):
            listing.splits = {split: listing.splits[NO_SPLITS]}
    names = {name for listing in listings.values() for name in listing.splits}
    for name, listing in listings.items():
        splits, own = listing.splits, training_split(listing.splits)
        if own and own != "train" and names != {NO_SPLITS}:
            splits["train"] = splits.pop(own) if own in (NO_SPLITS, UNLISTED) else splits[own]
        if "trainval" in names and "trainval" not in splits:
            splits["trainval"] = [*splits.get("train", ()), *splits.get("val", ())]
        if "val" in names and "val" not in splits and own:
            listing.notes.append(f"{name} has no validation split, and is only trained on; `split` gives it one")


def joined(listings: list[Listing]) -> Listing:
    whole = Listing([], format=" and ".join(dict.fromkeys(listing.format for listing in listings)))
    whole.is_devkit = any(listing.is_devkit for listing in listings)
    for listing in listings:
        whole.samples += listing.samples
        whole.classes = list(dict.fromkeys(whole.classes + listing.classes))
        whole.category_ids |= listing.category_ids
        whole.notes += listing.notes
        for name, samples in listing.splits.items():
            whole.splits.setdefault(name, []).extend(samples)
    order = {"train": 0, "val": 1, "test": 2, UNLISTED: 4}
    whole.splits = {name: whole.splits[name] for name in sorted(whole.splits, key=lambda n: (order.get(n, 3), n))}
    return whole


def take_later_labels(listing: Listing, images: Mapping[ListedImage, ImageFacts]) -> dict[ListedImage, ListedImage]:
    """Put an image of a later data set in the place of the same one in an earlier. Returns the new for each old sample.

    Corrected labels come back as a data set of their own. A validation or test image stays one, and is not trained on.
    """
    latest = {image.pixel_hash: sample for sample, image in images.items() if sample.source}
    pairs = ((sample, latest.get(image.pixel_hash, sample)) for sample, image in images.items())
    replaced = {old: new for old, new in pairs if new.tree is not old.tree}
    held_out = {replaced[old] for name in ("val", "test") for old in listing.splits.get(name, ()) if old in replaced}
    for name, samples in list(listing.splits.items()):
        own = [sample for sample in samples if sample not in held_out or name in ("val", "test")]
        listing.splits[name] = list(dict.fromkeys(replaced.get(sample, sample) for sample in own))
    return replaced


def never_labelled(listing: Listing, labelling: Labelling) -> list[str]:
    """Name the classes that each data set has no box of, since their objects count as background in it."""
    labels_by_set: dict[str, set[int | None]] = defaultdict(set)
    for sample in listing.samples:
        data_set = sample.tree.prefix.partition("/")[0]
        labels_by_set[data_set].update(labelling.labels.get(name) for name, box, *_ in sample.objects or () if box)
    boxed = set().union(*labels_by_set.values())
    remarks = []
    for name, labels in labels_by_set.items():
        if lacking := [one for label, one in enumerate(labelling.classes, 1) if label in boxed and label not in labels]:
            remarks.append(f"{name} never labels {some(lacking, 20)}: any that its images show count as background")
    return remarks
