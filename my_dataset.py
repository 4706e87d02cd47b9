"""A data set for a training loop of your own: VOCDataSet("VOCdevkit", "2012", transforms, "train.txt").

The training scripts read --data-path by the same steps, but not through this file. To train on a class that you have
edited here, hand it to them: `Parts(..., train_data=VOCDataSet(...), val_data=VOCDataSet(...))`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data_utils.dataset import load_dataset
from data_utils.images.decoding import load_annotated
from data_utils.settings import DataSettings
from train_utils.dataset import DetectionDataset, target_of
from train_utils.transforms import Target, Transform


class VOCDataSet(DetectionDataset):
    """One split of a data set as a PyTorch `Dataset`, in any format and layout that `--data-path` takes.

    An item is a PIL image and a target with [G, 4] `boxes` (x1, y1, x2, y2 in pixels), [G] `labels`, [G] `area`,
    [G] `iscrowd` (VOC's difficult flag) and [1] `image_id`. Label k is `classes[k - 1]`.

    Args:
        voc_root: the data set's folder, or a label file.
        year: which year of a VOCdevkit; other layouts ignore it.
        transforms: `(image, target) -> (image, target)`, applied to each item.
        txt_name: the split, as "train.txt" or "val".
        classes: class names in place of the data's own.
    """

    def __init__(
        self,
        voc_root: str | Path,
        year: str = "2012",
        transforms: Transform | None = None,
        txt_name: str = "train.txt",
        *,
        classes: Sequence[str] | None = None,
    ) -> None:
        # Find the split's files, and read and check every annotation. The formats are in data_utils/formats/.
        split = txt_name.removesuffix(".txt")
        data = load_dataset(DataSettings(data_path=Path(voc_root), year=(str(year),)), [split], classes)
        super().__init__(data.splits[split], transforms)
        self.classes = data.classes
        self.class_dict = {name: label for label, name in enumerate(data.classes, start=1)}

    def __getitem__(self, index: int) -> tuple[Any, Target]:
        record = self.images[index]  # the image's path and size, and its boxes and labels as arrays
        image = load_annotated(record)  # upright, in RGB
        target = target_of(record)  # the same boxes and labels as tensors
        if self.transforms is not None:
            image, target = self.transforms(image, target)
        return image, target
