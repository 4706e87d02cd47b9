"""Listed samples -> a Dataset: decode the images, settle the classes, repair the boxes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from data_utils.classes import class_names
from data_utils.discovery.listing import ListedImage, Listing
from data_utils.discovery.paths import split_named, suffix_of
from data_utils.discovery.split_lists import NO_SPLITS, UNLISTED, training_split
from data_utils.discovery.tree import Tree
from data_utils.errors import BadFile, UserError
from data_utils.formats.class_numbers import Hints
from data_utils.image_set import ImageSet, ImageSetBuilder, Row
from data_utils.images.decoding import ImageFacts, inspect_image
from data_utils.io.files import joined_path
from data_utils.io.scan import decoding_threads, scan
from data_utils.labelling import ClassChoice, category_ids, result_labels, settle_classes
from data_utils.layout import list_data
from data_utils.merging import never_labelled, take_later_labels
from data_utils.orientation import labelled_as_stored
from data_utils.problems import Kind, Problem, by_kind, count, listed, some
from data_utils.repair import misreading, repair
from data_utils.resizing import follow_resizing, states_other_size
from data_utils.settings import DataSettings


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]  # without the background
    splits: dict[str, ImageSet]
    category_ids: tuple[int, ...]  # a COCO source's own id for each class; otherwise 1 to K
    result_labels: dict[int, int]  # the label of each category id in a results file; 0 for a class that is left out
    format: str
    roots: tuple[Path, ...]  # the folders that were searched
    problems: tuple[Problem, ...]
    remarks: tuple[str, ...]  # on the data set as a whole
    class_error: str | None  # only `check` gets to see a data set that has one

    @property
    def skipped(self) -> int:
        """The number of bad files that were left out."""
        return sum(problem.kind is Kind.BAD for problem in self.problems)

    def notes(self) -> list[str]:
        """Write a line for each kind of thing that was repaired, dropped or left out."""
        lines = list(self.remarks)
        for kind, problems in by_kind(self.problems).items():
            lines.append(f"{count(len(problems), 'file')}: {kind.value} ({some([one.file for one in problems[:4]])})")
        return lines

    def with_remarks(self, *remarks: str) -> "Dataset":
        return replace(self, remarks=(*self.remarks, *remarks))

    def refuse_inside(self, output_dir: Path) -> None:
        """Refuse an output folder inside the data, where its files would be read as data the next time."""
        if any(output_dir.resolve().is_relative_to(root.resolve()) for root in self.roots):
            raise UserError(f"{output_dir} is inside the data set; choose an --output-dir outside it.")


class Reader:
    """A listed data set. Images are decoded only for the splits that are asked for."""

    def __init__(self, settings: DataSettings, classes: Sequence[str] | None = None, run_file: object = None) -> None:
        """List the data. `classes` are a model's, and `run_file` is its run's --classes, for unnamed YOLO labels."""
        self.settings = settings
        self.model_classes, self.choice = classes, ClassChoice(settings)
        own = settings.classes
        self.listed_classes = class_names(own)
        class_file = next((one for one in (own, run_file) if isinstance(one, Path) and one.exists()), None)
        # After --only or --rename, a model's classes are no longer in the order of the labels' numbers.
        self.listing: Listing = list_data(
            settings, Hints(settings.year, class_file, self.listed_classes or (None if self.choice else classes))
        )
        self.images: dict[ListedImage, ImageFacts | BadFile] = {}
        self.keeps_repeated_boxes = False
        self._as_stored: dict[ListedImage, bool | None] = {}
        self._resized_trees: set[Tree] = set()
        self.replaced: dict[ListedImage, ListedImage] = {}  # by the same image in a later data set
        if len(settings.data_paths) > 1:
            self.replaced = take_later_labels(self.listing, self.decode(self.listing.samples))

    def load(self, splits: Sequence[str] | None = None) -> Dataset:
        if splits is not None:
            return self.build({name: self.split(name) for name in splits})
        dataset = self.survey()
        self.refuse_errors(dataset)
        if not dataset.splits:
            raise UserError("\n  ".join([f"{self.settings.where} has no usable image.", *dataset.notes()]))
        return dataset

    def survey(self) -> Dataset:
        """Read every split that has an image, with errors noted and not raised."""
        dataset = self.assemble(self.listing.splits)
        return replace(dataset, splits={name: images for name, images in dataset.splits.items() if images})

    def build(self, splits: Mapping[str, Sequence[ListedImage]]) -> Dataset:
        dataset = self.assemble(splits)
        self.refuse_errors(dataset)
        for name, images in dataset.splits.items():
            if not images:
                lines = [f"The split {name} of {self.settings.where} has no usable image.", *dataset.notes()]
                raise UserError("\n  ".join(lines))
        return dataset

    def find(self, name: str) -> list[ListedImage] | None:
        splits = self.listing.splits
        for key in (name, *(key for key in splits if key.lower() == name.lower()), split_named(name)):
            if key in splits:
                return splits[key]
        if name == "trainval" and "train" in splits and "val" in splits:
            return list(dict.fromkeys(splits["train"] + splits["val"]))
        if name == NO_SPLITS:  # once for each image, though several COCO files may have it
            return list({s.name if s.image else s: s for samples in splits.values() for s in samples}.values())
        return None

    def split(self, name: str) -> list[ListedImage]:
        if (samples := self.find(name)) is None:
            there = ", ".join(self.listing.splits)
            raise UserError(f"{self.settings.where} has no split {name!r}. It has: {there}.")
        return samples

    def splittable(self) -> list[ListedImage]:
        return self.split(training_split(self.listing.splits) or "train")

    def refuse_errors(self, dataset: Dataset) -> None:
        messages = []
        if dataset.skipped and not self.settings.skip_bad_files:
            bad = [str(problem) for problem in dataset.problems if problem.kind is Kind.BAD]
            messages.append(
                f"{count(len(bad), 'file')} in {self.settings.where} cannot be used:{listed(bad)}\n"
                "Fix these files, or go on without them with --skip-bad-files."
            )
        if dataset.class_error:
            messages.append(dataset.class_error)
        if messages:
            raise UserError("\n".join(messages))

    def is_labelled(self, sample: ListedImage) -> bool:
        return sample.objects is not None or (self.settings.unlabelled_as_background and not sample.labelled_in)

    def decode(self, samples: Iterable[ListedImage], unlabelled_too: bool = False) -> dict[ListedImage, ImageFacts]:
        """Scan the images, and return the facts about those that can be read."""
        wanted = [s for s in samples if s.image and (unlabelled_too or s.source or self.is_labelled(s))]
        by_tree = defaultdict(list)
        for sample in wanted:
            if sample not in self.images:
                by_tree[sample.tree].append(sample)
        for tree, todo in by_tree.items():
            results = scan(tree.root, (sample.image or "" for sample in todo), inspect_image, decoding_threads())
            for sample in todo:
                result = results[sample.image or ""]
                if isinstance(result, list):  # from the cache
                    result = results[sample.image or ""] = ImageFacts(*result)
                self.images[sample] = result
            if tree not in self._resized_trees and self._of_other_size(todo):
                self._follow_resizing(tree)
        return {sample: image for sample in wanted if isinstance(image := self.images[sample], ImageFacts)}

    def _of_other_size(self, samples: Iterable[ListedImage]) -> dict[ListedImage, ImageFacts]:
        images = ((sample, self.images.get(sample)) for sample in samples)
        return {s: image for s, image in images if isinstance(image, ImageFacts) and states_other_size(s, image)}

    def _follow_resizing(self, tree: Tree) -> None:
        """Decide over the whole data set, so that the result does not depend on the splits in use."""
        self._resized_trees.add(tree)
        samples = [sample for sample in self.listing.samples if sample.tree is tree and sample.size]
        self.decode(samples)
        follow_resizing(self._of_other_size(samples))

    def _is_as_stored(self, sample: ListedImage, image: ImageFacts) -> bool | None:
        """Tell whether a turned photo was labelled as stored.

        All files of its kind decide that, whichever splits are in use.
        """
        if image.orientation == 1 or sample.upright or not sample.objects:
            return False
        if sample not in self._as_stored:
            kind = sample.tree, suffix_of(sample.file)
            others = self.decode(
                s for s in self.listing.samples if (s.tree, suffix_of(s.file)) == kind and not s.upright
            )
            self._as_stored |= labelled_as_stored({s: one for s, one in others.items() if one.orientation != 1})
        return self._as_stored[sample]

    def assemble(self, splits: Mapping[str, Sequence[ListedImage]], usable: list[ListedImage] | None = None) -> Dataset:
        """Make the data set of these samples. Those that are in it are appended to `usable`."""
        used = list(dict.fromkeys(sample for samples in splits.values() for sample in samples))
        self.decode(used)
        labelling = settle_classes(self.listing, used, self.choice, self.listed_classes, self.model_classes)
        in_use = set(used) if self.replaced else set()
        problems = [Problem(Kind.SUPERSEDED, old.name, new.name) for old, new in self.replaced.items() if new in in_use]
        image_sets = {}
        for name, samples in splits.items():
            ids = [sample.id for sample in samples if sample.id is not None]
            unique_ids = len(set(ids)) == len(ids)
            spare_id = max(ids, default=0) if unique_ids else 0
            builder, position = ImageSetBuilder(), spare_id
            for sample in samples:
                rows = self._rows(sample, labelling.labels, problems)
                image = self.images.get(sample)
                # A file that is skipped keeps its number, or results files would speak of other images.
                position += rows is not None or sample.error is not None or isinstance(image, BadFile)
                if rows is None or not isinstance(image, ImageFacts):
                    continue
                id = sample.id if unique_ids and sample.id is not None else position
                path = joined_path(sample.tree.root, sample.image or "")
                builder.add(path, id, image.width, image.height, rows, image.file_hash)
                if usable is not None:
                    usable.append(sample)
            image_sets[name] = builder.build()

        remarks = list(self.listing.notes)
        if self.choice.renamed:
            remarks.append(f"Renamed: {', '.join(f'{old} to {new}' for old, new in self.choice.renamed.items())}")
        if dropped := [name for name in labelling.own if not self.choice.of_data([name])]:
            remarks.append(f"Left out by --only, and so part of the background: {some(dropped, 20)}")
        if len(self.settings.data_paths) > 1:
            remarks += never_labelled(self.listing, labelling)
        trees = dict.fromkeys(sample.tree for sample in used)
        rest = set(self.listing.splits.get(UNLISTED, ())).difference(used)
        if labelled := sum(sample.source is not None for sample in rest):
            remarks.append(f"{count(labelled, 'annotated image')} in no split, and not used")
        if len(rest) > labelled:
            remarks.append(f"{count(len(rest) - labelled, 'image')} with no annotation and in no split, and not used")
        return Dataset(
            classes=labelling.classes,
            splits=image_sets,
            category_ids=category_ids(self.listing, used, labelling.classes),
            result_labels=result_labels(category_ids(self.listing, used, labelling.own), labelling, self.choice),
            format=self.listing.format,
            roots=tuple(
                tree.root / folder if not folder else (tree.root / folder).resolve()
                for tree in trees
                for folder in tree.folders
            ),
            problems=tuple(dict.fromkeys(problems)),
            remarks=tuple(dict.fromkeys(remarks)),
            class_error=labelling.error,
        )

    def _rows(self, sample: ListedImage, labels: Mapping[str, int], problems: list[Problem]) -> list[Row] | None:
        """Return a sample's repaired objects, or None if it is left out. What is wrong with it joins `problems`."""
        prefix, image = sample.tree.prefix, self.images.get(sample)
        if not (sample.source or sample.error or self.is_labelled(sample)):
            kind = Kind.LABELLED_ELSEWHERE if sample.labelled_in else Kind.UNLABELLED
            problems.append(Problem(kind, sample.name, sample.labelled_in or ""))
            return None
        if sample.error:
            problems.append(Problem(Kind.BAD, prefix + sample.file, sample.error))
        if isinstance(image, BadFile):
            problems.append(Problem(Kind.BAD, sample.name, image.cause))
        if sample.error or not isinstance(image, ImageFacts):
            return None
        file = sample.name if sample.shares_source else prefix + sample.file
        if cause := misreading(sample, image):
            boxes = f"its boxes in {sample.source}" if sample.shares_source else "its boxes"
            problems.append(Problem(Kind.BAD, file, f"{boxes} {cause}"))
            return None
        rows, done = repair(sample, image, labels, self._is_as_stored(sample, image), self.keeps_repeated_boxes)
        problems += [Problem(kind, file, "; ".join(dict.fromkeys(details))) for kind, details in done.items()]
        return None if Kind.NO_BOX_LEFT in done else rows
