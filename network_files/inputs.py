"""Refuse values that would surface far from their cause: as a NaN, a device-side assert or an empty result."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from network_files.boxes import sides


def check_images(images: Sequence[Tensor]) -> None:
    if len(images) == 0:
        raise ValueError("the batch holds no image")
    for index, image in enumerate(images):
        if image.ndim != 3:
            raise ValueError(f"image {index} must have the shape [C, H, W], not {list(image.shape)}")
        if not (image.is_floating_point() or image.dtype == torch.uint8):
            raise TypeError(f"image {index} must hold floats in 0..1 or uint8, not {image.dtype}")


def check_targets(targets: Sequence[Mapping[str, Tensor]] | None, images: int, num_classes: int | None) -> None:
    if targets is None or len(targets) != images:
        raise ValueError("training needs one target for each image; call model.eval() to detect")
    for index, target in enumerate(targets):
        boxes, labels = target["boxes"], target["labels"]
        if labels.ndim != 1 or (boxes.shape != (len(labels), 4) and (len(labels) or boxes.numel())):
            shapes = f"{list(boxes.shape)} and {list(labels.shape)}"
            raise ValueError(f"target {index} must have [G, 4] boxes and [G] labels, not {shapes}")

    boxes = torch.cat([target["boxes"].reshape(-1, 4) for target in targets])
    labels = torch.cat([target["labels"] for target in targets])
    good_box = (sides(boxes) > 0).all(dim=1) & boxes.isfinite().all(dim=1)
    good = good_box & (labels >= 0) & (labels < (num_classes or torch.inf))
    if not good.all():  # one wait for the GPU, whatever the size of the batch
        first = int(good.int().argmin())
        index = [index for index, target in enumerate(targets) for _ in target["labels"]][first]
        if not good_box[first]:
            raise ValueError(f"target {index} has the box {boxes[first].tolist()}: it needs x1 < x2 and y1 < y2")
        raise ValueError(
            f"target {index} has the label {int(labels[first])}, but the model has {num_classes} classes, "
            "the background (0) among them"
        )


class NotFinite(FloatingPointError):
    """Inference has met NaN or infinity, as when float16 overflows."""


def check_scores(scores: Tensor) -> None:
    """Refuse NaN scores. They are below every threshold, and so would pass for an image without objects."""
    if scores.isnan().any():
        raise NotFinite("The detector's features or scores are not finite.")
