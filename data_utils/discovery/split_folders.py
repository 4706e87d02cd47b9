"""Splits that come from the names of folders and label files.

A name that says nothing else is a split: valid, TestImages, test-2, holdout. One that says more, such as pets_test, may
as well be a class, such as pregnancy_test. It is a split only beside a name of another split, such as pets_train.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from data_utils.discovery.listing import ListedImage, Listing
from data_utils.discovery.paths import folder_of, split_named, split_of_folder

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_A-Za-z]+")
_FILLER = re.compile(
    r"(data)?sets?|data|(image|img|photo|pic|picture|frame|file|label|sample)s?|split|dev|annotat\w+|labell?ed"
)
_SYNONYMS = {"holdout": "test", "heldout": "test", "unseen": "test", "eval": "eval", "evaluation": "eval"}


class Mention(NamedTuple):
    """A word in a name that stands for a split."""

    split: str
    subject: str  # the other words, such as "pets"; without those that any split may have, such as "images"


def mention_in(path: str) -> Mention | None:
    """Find the first word in a name or a path that stands for a split."""
    for name in path.split("/"):
        words = [word.lower() for word in _WORD.findall(re.sub(r"(?i)(hold|held)[ _-]out", r"\1out", name))]
        words = [word for word in words if not _FILLER.fullmatch(word)]
        for position, word in enumerate(words):
            if split := split_named(word) or _SYNONYMS.get(word):
                return Mention(split, " ".join(words[:position] + words[position + 1 :]))
    return None


def splits_of(mentions: Mapping[str, Mention], any_partner: bool) -> dict[str, str]:
    """Decide which names are splits. One with a subject needs a partner: of that subject, or of any if allowed."""
    by_subject = defaultdict(set)
    for split, subject in mentions.values():
        by_subject[subject].add(split)
    every = set().union(*by_subject.values())
    evaluation = "test" if "val" in every else "val"
    return {
        name: evaluation if split == "eval" else split
        for name, (split, subject) in mentions.items()
        if not subject or len(every if any_partner else by_subject[subject]) > 1
    }


def splits_from_folders(listing: Listing) -> dict[str, list[ListedImage]]:
    places = {sample: (folder_of(sample.image or ""), folder_of(sample.file)) for sample in listing.samples}
    folders = {folder for pair in places.values() for folder in pair}
    mentions = {folder: one for folder in folders if (one := mention_in(split_of_folder(folder) or folder))}
    # Beside folders that name no split, such as bus, toy_train and pregnancy_test are classes like it.
    has_others = any(sample.source and mentions.keys().isdisjoint(pair) for sample, pair in places.items())
    names = splits_of(mentions, any_partner=not has_others)

    splits = defaultdict(list)
    for sample, (of_image, of_file) in places.items():
        if split := names.get(of_image) or names.get(of_file):
            splits[split].append(sample)
    labelled = {name: sum(bool(sample.source) for sample in samples) for name, samples in splits.items()}
    everything = sum(bool(sample.source) for sample in listing.samples)
    if list(splits) == ["train"] and labelled["train"] < everything:
        splits.clear()  # among folders such as car and bus, this one holds trains
    notes = []
    for folder, (split, _) in sorted(mentions.items()):
        if folder not in names and split != "train":
            notes.append(f"{folder} is not taken for a split. If it is one, name it just val or test")
        elif names.get(folder) in splits and not split_of_folder(folder):
            notes.append(f"{folder} is taken for the {names[folder]} split")
    listing.notes += notes[:6]
    # Photos that nobody has labelled yet are no split. Test images are kept from training, labelled or not.
    return {name: samples for name, samples in splits.items() if labelled[name] or name == "test" or not everything}
