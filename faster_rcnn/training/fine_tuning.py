"""Getting the first weights into a new run's model, and choosing the layers that will learn."""

from typing import Any

import torch
from torch import nn

from backbone.layers import body_of, train_last_stages
from data_utils.errors import UserError
from data_utils.labelling import ClassChoice
from data_utils.problems import some
from data_utils.settings import DataSettings
from faster_rcnn.settings import TrainSettings
from faster_rcnn.training.data import RunData
from faster_rcnn.weights.initial import InitialWeights, Rows, load_into, rows_by_name
from faster_rcnn.weights.saved_models import SavedModel
from train_utils.recipe import Recipe


def initialise(
    model: nn.Module, weights: InitialWeights, settings: TrainSettings, recipe: Recipe, data: RunData
) -> list[str]:
    """Load the first weights, and freeze the layers that the recipe does not train. Returns notes for the user."""
    rows, notes = _predictor_rows(settings, recipe, weights.detector, data) if weights.detector else (None, [])
    notes += load_into(model, weights, rows)
    if recipe.share_box_regression:
        _tie_box_regressors(model)
    if recipe.trainable_layers is not None:
        _freeze(model, recipe.trainable_layers)
    return notes


def _predictor_rows(
    settings: TrainSettings, recipe: Recipe, detector: SavedModel, data: RunData
) -> tuple[Rows | None, list[str]]:
    """Choose the rows of a detector's predictor to start from. Also returns notes on the classes it will forget."""
    renamed = ClassChoice(DataSettings(rename=settings.rename)).of_model(detector.classes or ())
    known = [renamed[name] for name in detector.classes or ()]
    by_name, continued = rows_by_name(data.classes, known), bool(settings.start_epoch)
    is_unnamed = not detector.ours and settings.init != "coco" and None in by_name
    unnamed = f"{detector.source} does not name its classes"
    # Unnamed classes are taken for the data's only where the user says that this is the same training going on.
    if is_unnamed and detector.num_classes == len(by_name) and (continued or settings.classes):
        return range(len(by_name)), [f"{unnamed}: they are taken for the data's, in order"]
    if not known or not (recipe.keep_known_classes or continued or set(known) == set(data.classes)):
        return None, ["The predictor starts afresh, for all classes"]
    notes = [f"{unnamed}: by their number, they are taken for {some(known)}"] if detector.classes_are_guessed else []
    shown = [by_name[label] for label in set(data.files.splits["train"].labels.tolist())] if data.files else by_name
    lost = {row: name for row, name in enumerate(known, 1) if row not in shown and not name.startswith("unused-")}
    if dropped := [name for row, name in lost.items() if row not in by_name]:
        notes.append(f"Dropped from the --init detector, since the data has no such class: {some(dropped, 20)}")
    if unseen := [name for row, name in lost.items() if row in by_name]:
        notes.append(f"The --init detector will unlearn these, which have no training box: {some(unseen, 20)}")
    return by_name, notes + (["To keep a class, add its data: --data-path OLD NEW"] if lost else [])


@torch.no_grad()
def _tie_box_regressors(model: Any) -> None:
    """Start all classes' box regressors from their mean. They will get equal updates, and so stay equal."""
    for parameter in model.roi_heads.box_predictor.bbox_pred.parameters():
        by_class = parameter.unflatten(0, (-1, 4))
        by_class.copy_(by_class[1:].mean(dim=0))


def _freeze(model: nn.Module, trainable_layers: int) -> None:
    try:
        train_last_stages(body_of(model), trainable_layers)
    except ValueError as error:
        raise UserError(f"--trainable-layers: {error}.") from error
