"""What `--init` names, and how it gets into a new model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from torch import Tensor
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_V2_Weights, FasterRCNN_ResNet50_FPN_Weights

from backbone import pretrained
from backbone.weights import load_part
from data_utils.errors import UserError
from faster_rcnn.models import timm_body
from faster_rcnn.presets import TIMM, ModelSettings, preset
from faster_rcnn.saved_models import SavedModel, load_strictly, model_in, tensors_in
from network_files import FasterRCNN
from train_utils.checkpoint import load_checkpoint
from train_utils.learner import body_of

COCO_URLS = {
    "resnet50_fpn": FasterRCNN_ResNet50_FPN_Weights.COCO_V1.url,
    "resnet50_fpn_v2": FasterRCNN_ResNet50_FPN_V2_Weights.COCO_V1.url,
}
# VOC's names, where COCO's for the same thing differ by more than case and spaces
SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
PREDICTOR = "roi_heads.box_predictor."


@dataclass(frozen=True)
class InitialWeights:
    """A whole detector, a backbone's tensors, or neither."""

    source: str
    detector: SavedModel | None = None
    backbone: dict[str, Tensor] | None = None

    @property
    def pretrained(self) -> bool:
        return self.detector is not None or self.backbone is not None


def read_file(path: Path, model: str | None) -> InitialWeights:
    if path.is_dir():
        path /= "best.pth"
    if not path.exists():
        raise UserError(f"--init takes coco, imagenet, none or a file, and there is no file {path}.")
    content = load_checkpoint(path)
    detector = model_in(content, str(path), model)
    return InitialWeights(str(path), detector, None if detector else tensors_in(content))


def fetch(init: str, model: str) -> InitialWeights:
    """`init` is coco, imagenet or none. A file that the user has placed comes before a download."""
    if init == "none":
        return InitialWeights("random weights")
    if init == "coco":
        if model not in COCO_URLS:
            raise UserError(f"There are no COCO weights for {model}. Use --init imagenet, none, or a file.")
        url = COCO_URLS[model]
        found = _placed_or_downloaded(f"fasterrcnn_{model}_coco.pth", url, lambda: pretrained.from_url(url), "imagenet")
        detector = model_in(found[1], found[0], model)
        if detector is None:
            raise UserError(f"{found[0]} holds no detector. It should be the file at {url}")
        return InitialWeights(found[0], detector)
    if model.startswith(TIMM):
        return InitialWeights(f"timm's {model.removeprefix(TIMM)}", backbone=_timm_weights(model))
    mobile = model.startswith("mobilenet")
    name, repository = (
        ("mobilenet_v2.pth", pretrained.MOBILENET_V2) if mobile else ("resnet50.pth", pretrained.RESNET50)
    )
    source, content = _placed_or_downloaded(
        name, f"huggingface.co/{repository}", lambda: pretrained.from_hub(repository)
    )
    return InitialWeights(source, backbone=tensors_in(content))


def _placed_or_downloaded(
    name: str, origin: str, download: Callable[[], dict[str, Tensor]], other: str | None = None
) -> tuple[str, dict[str, Tensor]]:
    if path := pretrained.placed_file(name):
        return str(path), load_checkpoint(path)
    try:
        return origin, download()
    except (OSError, ValueError, HTTPException) as error:
        choices = ", ".join(f"--init {choice}" for choice in (other, "none", "FILE") if choice)
        raise UserError(
            f"The weights at {origin} cannot be had ({str(error).splitlines()[0]}).\n"
            f"Place torchvision's file as {Path('backbone', name).resolve()}, or start otherwise: {choices}."
        ) from error


def _timm_weights(model: str) -> dict[str, Tensor]:
    try:
        return timm_body(preset(model, norm="live"), pretrained=True).state_dict()
    except OSError as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"The weights of {model} cannot be had ({cause}). Use --init none, or --init FILE.") from error


def load_into(
    model: FasterRCNN, settings: ModelSettings, weights: InitialWeights, rows: Sequence[int | None] | None
) -> None:
    """`rows[k]` is the row of a detector's predictor that label k starts from, if any. None starts all afresh."""
    if weights.backbone is not None:
        try:
            load_part(body_of(model), {key.removeprefix("features."): value for key, value in weights.backbone.items()})
        except ValueError as error:
            raise UserError(f"{weights.source} is no backbone of {settings.name}: {error}.") from error
    elif weights.detector is not None:
        old = weights.detector.state
        fresh = {key: value.clone() for key, value in model.state_dict().items() if key.startswith(PREDICTOR)}
        for key, value in fresh.items():
            per_class = 4 if "bbox_pred" in key else 1
            for label, row in enumerate(rows or ()):
                if row is not None and old[key].shape[1:] == value.shape[1:]:
                    value[label * per_class : (label + 1) * per_class] = old[key][
                        row * per_class : (row + 1) * per_class
                    ]
        load_strictly(model, old | fresh, weights.source, settings.name)


def rows_by_name(classes: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """For the background and each of `classes`, its label among the `known` ones."""

    def plain(name: str) -> str:
        letters = "".join(character for character in name.casefold() if character not in " _-")
        return SYNONYMS.get(letters, letters)

    loose = {plain(name): label for label, name in enumerate(known, start=1)}
    return [0, *(known.index(name) + 1 if name in known else loose.get(plain(name)) for name in classes)]
