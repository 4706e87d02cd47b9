"""Annotated images -> a VOC, COCO or YOLO data set that this project and the labelling tools can read."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import yaml
from lxml import etree

from data_utils.discovery.split_lists import DEFAULT_SUBSET, NO_SPLITS, training_split
from data_utils.errors import UserError
from data_utils.formats.voc import DATUMARO_META, LABEL_MAP
from data_utils.image_set import ImageSet
from data_utils.io.atomic import atomic_folder, refuse_existing
from data_utils.records import AnnotatedImage

Format = Literal["voc", "coco", "yolo"]
Splits = Mapping[str, ImageSet]

# One folder holds one data set: a second format beside it would hide the first, or be hidden.
_TOP_NAMES = (
    *("Annotations", "JPEGImages", "ImageSets", LABEL_MAP, DATUMARO_META),
    *("annotations", "images", "labels", "data.yaml"),
)
_NOT_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def write_dataset(
    format: Format,
    folder: Path,
    classes: Sequence[str],
    splits: Mapping[str, Iterable[AnnotatedImage]],
    category_ids: Sequence[int] | None = None,
) -> list[str]:
    """Write the data set with copies of its images, whole or not at all, and return what the format could not hold.

    The single split "all" is written as data without splits. `category_ids` are COCO's; unset, they count from 1.
    """
    refuse_existing(folder, _TOP_NAMES)
    for name in splits:
        if Path(name).name != name or name.startswith("."):
            raise UserError(f"The split name {name!r} cannot be a file name.")
    sets = {name: images if isinstance(images, ImageSet) else ImageSet.of(images) for name, images in splits.items()}
    ids = list(category_ids or range(1, len(classes) + 1))
    losses = _losses(format, sets, ids)
    with atomic_folder(folder) as partial:
        if format == "voc":
            renamed = _write_voc(partial, classes, sets)
        elif format == "coco":
            renamed = _write_coco(partial, classes, _without_trainval(sets), ids)
        else:
            renamed = _write_yolo(partial, classes, _without_trainval(sets))
    if renamed:
        losses.append(f"the names of {len(renamed)} images, which were taken: {renamed[0]}, for one")
    return losses


class _ImageCopier:
    """Copies images. Annotations and results files go by stem, so no two images share one, whatever its case."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.renamed: list[str] = []
        self._names: dict[Path, Path] = {}
        self._uses = dict.fromkeys(reserved, 1)

    def copy(self, source: Path, folder: Path) -> Path:
        """Copy an image into a folder, and return its file name there."""
        if source not in self._names:
            stem = wanted = _NOT_IN_XML.sub("_", source.stem).strip().lstrip(".#") or "image"
            while stem.casefold() in self._uses:
                self._uses[wanted.casefold()] += 1
                stem = f"{wanted}_{self._uses[wanted.casefold()]}"
            self._uses[stem.casefold()] = 1
            self._names[source] = Path(stem + source.suffix)
            if stem != source.stem:
                self.renamed.append(f"{source} is now {self._names[source]}")
        if not (target := folder / self._names[source]).exists():
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        return self._names[source]


def _write_voc(folder: Path, classes: Sequence[str], splits: Splits) -> list[str]:
    if unfit := [name for name in classes if _NOT_IN_XML.search(name)]:
        raise UserError(f"XML cannot hold the control character in the class name {unfit[0]!r}.")
    copier = _ImageCopier()
    (folder / "Annotations").mkdir()
    for split, images in splits.items():
        stems = []
        for image in images:
            name = copier.copy(image.path, folder / "JPEGImages")
            (folder / "Annotations" / f"{name.stem}.xml").write_bytes(_voc_xml(image, name, classes))
            stems.append(name.stem)
        subset = DEFAULT_SUBSET if list(splits) == [NO_SPLITS] else split  # CVAT finds the images by these lists
        _write_lines(folder / "ImageSets" / "Main" / f"{subset}.txt", stems)
    # XML has no class list. These are CVAT's, and keep the order and the classes that have no box.
    if any(":" in name or name.startswith("#") or name == "background" for name in classes):
        (folder / DATUMARO_META).write_text(json.dumps({"labels": list(classes)}), encoding="utf-8")
    else:
        _write_lines(folder / LABEL_MAP, (f"{name}:::" for name in ("background", *classes)))
    return copier.renamed


def _voc_xml(image: AnnotatedImage, name: Path, classes: Sequence[str]) -> bytes:
    def add(parent: Any, tag: str, **children: object) -> Any:
        element = etree.Element(tag) if parent is None else etree.SubElement(parent, tag)
        for child, value in children.items():
            etree.SubElement(element, child).text = str(value)
        return element

    root = add(None, "annotation", folder="JPEGImages", filename=name)
    add(root, "size", width=image.width, height=image.height, depth=3)
    for (x1, y1, x2, y2), label, _, difficult, crowd in _objects(image):
        # To other tools a crowd is a difficult box, the nearest thing that VOC has.
        flags = {"difficult": 1, "iscrowd": 1} if crowd else {"difficult": int(difficult)}
        element = add(root, "object", name=classes[label - 1], pose="Unspecified", truncated=0, **flags)
        add(element, "bndbox", xmin=_short(x1), ymin=_short(y1), xmax=_short(x2), ymax=_short(y2))
    return etree.tostring(root, encoding="utf-8", pretty_print=True)


def _write_coco(folder: Path, classes: Sequence[str], splits: Splits, ids: Sequence[int]) -> list[str]:
    copier = _ImageCopier()
    (folder / "annotations").mkdir()
    categories = [{"id": id, "name": name, "supercategory": ""} for id, name in zip(ids, classes, strict=True)]
    for split, images in splits.items():
        image_folder = folder / "images" / ("" if list(splits) == [NO_SPLITS] else split)
        has_own_ids = len({image.id for image in images}) == len(images)
        entries: list[dict[str, object]] = []
        annotations: list[dict[str, object]] = []
        for position, image in enumerate(images, 1):
            id = image.id if has_own_ids else position
            name = str(copier.copy(image.path, image_folder))
            entries.append({"id": id, "file_name": name, "width": image.width, "height": image.height})
            for (x1, y1, x2, y2), label, area, difficult, crowd in _objects(image):
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": id, "category_id": ids[label - 1]}
                    | {"bbox": [_short(value) for value in (x1, y1, x2 - x1, y2 - y1)], "area": _short(area)}
                    | {"iscrowd": int(crowd), "segmentation": []}
                    | ({"difficult": 1} if difficult else {})
                )
        document = {"info": {}, "licenses": [], "categories": categories, "images": entries, "annotations": annotations}
        path = folder / "annotations" / f"instances_{split}.json"
        path.write_text(json.dumps(document), encoding="utf-8")
    return copier.renamed


def _write_yolo(folder: Path, classes: Sequence[str], splits: Splits) -> list[str]:
    renamed: list[str] = []
    unsplit = list(splits) == [NO_SPLITS]
    for split, images in splits.items():
        below = "" if unsplit else split
        copier = _ImageCopier(reserved=["classes"])
        for image in images:
            if len(image.crowd) and image.crowd.all():
                continue  # without its crowds it would pass for background
            lines = [_yolo_line(image, box, label) for box, label, _, _, crowd in _objects(image) if not crowd]
            name = copier.copy(image.path, folder / "images" / below)
            _write_lines(folder / "labels" / below / f"{name.stem}.txt", lines)
        renamed += copier.renamed
    if unsplit:
        _write_lines(folder / "labels" / "classes.txt", classes)  # where labelImg looks for it
    # YOLO's trainers insist on a train and a val entry. One folder for both is their way to say "no validation split".
    folders = {} if unsplit else {split: f"images/{split}" for split in splits}
    train = "images" if unsplit else folders.get(training_split(splits) or "")
    sources = {"train": train, "val": train} | folders
    text = yaml.safe_dump({**sources, "names": dict(enumerate(classes))}, allow_unicode=True, sort_keys=False)
    (folder / "data.yaml").write_text(text, encoding="utf-8")
    return renamed


def _yolo_line(image: AnnotatedImage, box: Sequence[float], label: int) -> str:
    x1, y1, x2, y2 = np.divide(box, (image.width, image.height) * 2)
    return f"{label - 1} " + " ".join(f"{value:.12f}" for value in ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1))


def _without_trainval(splits: Splits) -> Splits:
    """Leave trainval out where each split has its own copies: it would double the data, and the reader can make it."""
    paths = {name: {image.path for image in splits.get(name, ())} for name in ("train", "val", "trainval")}
    if paths["train"] and paths["val"] and paths["trainval"] == paths["train"] | paths["val"]:
        return {name: images for name, images in splits.items() if name != "trainval"}
    return splits


def _losses(format: Format, splits: Splits, ids: Sequence[int]) -> list[str]:
    if format == "coco":
        return []
    difficult = crowds = only_crowds = areas = 0
    seen = set()
    for image in (image for images in splits.values() for image in images):
        if image.path not in seen:
            seen.add(image.path)
            difficult += int(image.difficult.sum())
            crowds += int(image.crowd.sum())
            only_crowds += bool(len(image.crowd) and image.crowd.all())
            box_areas = (image.boxes[:, 2:] - image.boxes[:, :2]).prod(axis=1)
            areas += int((~np.isclose(image.areas, box_areas, rtol=1e-3)).sum())
    counts = {f"the mask areas of {areas} objects, which sort them into small, medium and large": areas}
    counts["COCO's category ids"] = list(ids) != list(range(1, len(ids) + 1))
    if format == "yolo":
        counts[f"the difficult flag of {difficult} boxes, which are ordinary boxes now"] = difficult
        counts[f"{crowds} crowd regions"] = crowds
        counts[f"{only_crowds} images that hold nothing but crowds"] = only_crowds
    return [loss for loss, count in counts.items() if count]


def _objects(image: AnnotatedImage) -> Iterator[tuple[list[float], int, float, bool, bool]]:
    columns = (image.boxes, image.labels, image.areas, image.difficult, image.crowd)
    return zip(*(column.tolist() for column in columns), strict=True)


def _short(value: float) -> float:
    """Write 12.0 as 12, since many VOC readers take only whole numbers."""
    value = round(value, 6)
    return int(value) if value.is_integer() else value


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="\n")
