"""Settling a data set's classes, and the label of each name that its annotations use."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from data_utils.classes import VOC_CLASSES, by_spelling, clean_name, match_names
from data_utils.discovery.listing import ListedImage, Listing
from data_utils.errors import UserError
from data_utils.problems import count, some
from data_utils.settings import DataSettings


class ClassChoice:
    """What --rename and --only make of a class name."""

    def __init__(self, settings: DataSettings) -> None:
        self.only = list(dict.fromkeys(map(clean_name, settings.only)))
        self.renamed: dict[str, str] = {}
        for rule in settings.rename:
            old, _, new = map(clean_name, rule.partition("="))
            if not old or not new or "=" in new:
                raise UserError(f"--rename takes OLD=NEW, such as kitten=cat puppy=dog, not {rule!r}.")
            if self.renamed.setdefault(old, new) != new:
                raise UserError(f"--rename gives {old!r} two names: {self.renamed[old]!r} and {new!r}.")

    def __bool__(self) -> bool:
        return bool(self.only or self.renamed)

    def of_data(self, names: Collection[str]) -> dict[str, str]:
        """Map each of the data's names that is kept to its new name."""
        targets = list(self.renamed.values())
        return self._kept(
            {name: name for name in names} | {n: targets[k - 1] for n, k in match_names(names, [*self.renamed]).items()}
        )

    def of_model(self, classes: Sequence[str]) -> dict[str, str]:
        """Map each of a model's classes that is kept to its new name. They may have been renamed already."""
        done = match_names(classes, list(set(self.renamed.values())))
        new = self.of_data([name for name in classes if name not in done]) | self._kept({name: name for name in done})
        return {name: new[name] for name in classes if name in new}

    def _kept(self, new: dict[str, str]) -> dict[str, str]:
        kept = match_names(new.values(), self.only)
        return {old: name for old, name in new.items() if name in kept or not self.only}

    def refuse_unknown(self, own: Sequence[str], given: Sequence[str]) -> None:
        """Refuse a misspelt name, which would otherwise change nothing, or leave nothing."""
        known = {name.casefold() for name in (*own, *given)}
        applied = {old: new for old, new in self.renamed.items() if old.casefold() in known or new in given}
        after = (known - {old.casefold() for old in applied}) | {new.casefold() for new in applied.values()}
        unknown = [f"--rename {old}" for old in self.renamed if old not in applied]
        unknown += [f"--only {name}" for name in self.only if name.casefold() not in after]
        if unknown:
            order = " --only takes the new names." if self.only and self.renamed else ""
            raise UserError(f"{unknown[0]}: the data has no such class. It has: {some(own, 100)}.{order}")


class Labelling(NamedTuple):
    classes: tuple[str, ...]
    labels: dict[str, int]  # by name as written; those that --only drops are absent
    own: tuple[str, ...]  # the classes before --rename and --only, whatever the model's are
    error: str | None  # with one, `classes` holds the offending names too, so that `check` can still count them


def settle_classes(
    listing: Listing,
    used: Sequence[ListedImage],
    choice: ClassChoice,
    listed: Sequence[str] | None,
    model: Sequence[str] | None,
) -> Labelling:
    """Settle the classes: a `model`'s, else the `listed` ones, else those of all the data's samples, `used` or not."""
    written, boxless = _names(listing.samples)
    own = list(listed or listing.classes)
    if not own and listing.is_devkit and len(match_names(written, VOC_CLASSES)) == len(written):
        own = list(VOC_CLASSES)
    own += _outside(written, own)
    given = listed if model is None else model
    choice.refuse_unknown(own, given or ())

    samples = listing.samples if given is None else used
    new = choice.of_data(written if given is None else _names(used)[0])
    classes = list(dict.fromkeys((choice.of_data(own) if given is None else choice.of_model(given)).values()))
    error = None
    if outside := _outside(set(new.values()), classes):
        error = f"These names are not among the classes ({', '.join(classes)}):{_describe(outside, new, samples)}\n"
        error += "Correct them in the annotations, give them a class with --rename, or leave them out with --only."
        classes += outside
    if given is None and (twins := [name for group in by_spelling(classes) if len(group) > 1 for name in group]):
        error = f"These class names differ only in case:{_describe(twins, new, samples)}\n"
        error += "Merge them with --rename OLD=NEW, or give --classes a JSON list with both to keep them apart."
    labels = match_names(new.values(), classes)
    by_name = dict.fromkeys(choice.of_data(boxless), 0) | {name: labels[new[name]] for name in new}
    return Labelling(tuple(classes), by_name, tuple(own), error)


def category_ids(listing: Listing, used: Iterable[ListedImage], classes: Sequence[str]) -> tuple[int, ...]:
    """Return each class's id in the COCO files, as the files in use have it; 1 to K for the other formats."""
    in_use = {sample.tree.prefix + sample.file for sample in used} if listing.category_ids else set()
    ids: dict[int, int] = {}
    for source in sorted(listing.category_ids, key=lambda source: source not in in_use):
        by_name = listing.category_ids[source]
        for name, label in match_names(by_name, classes).items():
            if label not in ids and by_name[name] not in ids.values():
                ids[label] = by_name[name]
    spare = max((id for by_name in listing.category_ids.values() for id in by_name.values()), default=0)
    return tuple(ids.get(label, spare + label) for label in range(1, len(classes) + 1))


def result_labels(own_ids: Sequence[int], labelling: Labelling, choice: ClassChoice) -> dict[int, int]:
    """Map each category id of a results file, which has the data's own classes, to its label; 0 if dropped."""
    new = choice.of_data(labelling.own)
    known = match_names(new.values(), labelling.classes)
    labels = {id: known.get(new.get(name, ""), 0) for id, name in zip(own_ids, labelling.own, strict=True)}
    lacking = sorted(set(range(1, len(labelling.classes) + 1)).difference(labels.values()))
    return labels | dict(enumerate(lacking, max(own_ids, default=0) + 1))


def names_of_boxes(listing: Listing) -> set[str]:
    return _names(listing.samples)[0]


def _names(samples: Iterable[ListedImage]) -> tuple[set[str], set[str]]:
    """Collect the names of boxes, and those of points and lines, which make no class."""
    found = {(raw[0], raw[1] is None) for sample in samples for raw in sample.objects or ()}
    return {name for name, boxless in found if not boxless}, {name for name, boxless in found if boxless}


def _outside(names: Collection[str], classes: Sequence[str]) -> list[str]:
    known = match_names(names, classes)
    return sorted((name for name in names if name not in known), key=lambda name: (name.casefold(), name))


def _describe(names: Sequence[str], new: dict[str, str], samples: Sequence[ListedImage]) -> str:
    counts = Counter(new.get(raw[0]) for sample in samples for raw in sample.objects or ())
    example = {new.get(raw[0]): sample for sample in reversed(samples) for raw in sample.objects or ()}
    lines = [
        f"\n  {name!r}: {count(counts[name], 'box')}"
        + (f", as in {example[name].tree.root / example[name].file}" if name in example else "")
        for name in names
    ]
    return "".join(lines)
