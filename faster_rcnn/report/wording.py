"""The report's words: how numbers and names are written, and the sentences drawn from the numbers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from train_utils.metrics import Scores
from train_utils.metrics.scores import DEFAULT_CAP

History = Sequence[Mapping[str, float | None]]


class ErrorKind(NamedTuple):
    title: str
    meaning: str
    advice: str


ERROR_KINDS = {
    "wrong_class": ErrorKind(
        "Wrong class",
        "A good box with another class's name.",
        "The confusion matrix shows the pairs; check their labels and add examples of them.",
    ),
    "poor_box": ErrorKind(
        "Poor box",
        "The right class, but IoU between 0.1 and 0.5.",
        "Try a larger --min-size or more epochs, and check that the boxes are labelled consistently.",
    ),
    "duplicate": ErrorKind(
        "Duplicate",
        "A second box on an object that was already found.",
        "Look for touching objects that are labelled as one.",
    ),
    "background": ErrorKind(
        "Background",
        "A box that fits no labelled object.",
        "Look for objects that lack a label, and add images of what fools the model.",
    ),
    "missed": ErrorKind(
        "Missed",
        "An object with no detection, not even a poor or misnamed one.",
        "Try a larger --min-size for small objects, more epochs, or more examples.",
    ),
}

_NOTICEABLE_RISE = 1.03  # validation loss wobbles by a percent or two from epoch to epoch
_FEW_OBJECTS = 20
_FEW_STEPS, _GOOD_AP50 = 500, 0.9  # with fewer steps, a model is still learning, unless it is that good


class Finding(NamedTuple):
    lead: str
    detail: str


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def short(name: str, length: int = 24) -> str:
    """Shorten a name to one line that fits a label. The middle goes, since long names tend to differ at one end."""
    name = " ".join(name.split())
    return name if len(name) <= length else f"{name[: length // 2]}…{name[-(length // 2 - 1) :]}"


def series(history: History, key: str, by: str = "epoch") -> dict[int, float]:
    """Return a column's values by epoch or step, for the rows that have one."""
    values = ((int(row[by] or 0), row.get(key)) for row in history)
    return {place: value for place, value in values if value is not None and math.isfinite(value)}


def sample_note(history: History, val_images: int) -> str:
    """Write the words that follow a score that is not on all of the validation split."""
    sample = next((row["val_sample"] for row in reversed(history) if row.get("val_sample")), None)
    return f" on a sample of {sample:,.0f} of the {val_images:,} validation images" if sample else ""


def too_few_steps(history: History) -> list[Finding]:
    steps = history[-1].get("step") if history else None
    if not steps or steps >= _FEW_STEPS or max(series(history, "AP50").values(), default=0) >= _GOOD_AP50:
        return []
    detail = (
        "A detector needs about a thousand, so its errors say little about the data yet. "
        "Give it a larger --time-limit or more --epochs, or a smaller --min-size, which makes steps quicker."
    )
    return [Finding(f"Too few steps: the run has made only {steps:,.0f}.", detail)]


def weakest_first(scores: Scores) -> list[str]:
    """List the classes that have objects, weakest first."""
    return sorted(scores.pr_curves, key=lambda name: scores.per_class[name].AP50 or 0.0)


def findings(scores: Scores | None, history: History) -> list[Finding]:
    if scores is None:
        return [Finding("No scores yet.", "They appear after the first evaluation."), *_about_training(history)]
    if not scores.pr_curves:
        nothing = Finding("There is nothing to find.", "These images have no labelled objects, so AP is undefined.")
        return [nothing, *_about_training(history)]
    if short_run := too_few_steps(history):  # advice that is drawn from its errors would mislead
        return [*short_run, *_about_results(scores), *_about_data(scores)]
    errors = [*_about_errors(scores), *_about_training(history), *_about_labels(scores)]
    return [*_about_results(scores), *errors, *_about_data(scores)]


def _about_results(scores: Scores) -> Iterator[Finding]:
    objects = counted(sum(one.objects for one in scores.per_class.values()), "object")
    if scores.best_threshold is None:
        yield Finding("No detection is right.", f"Of {objects}, none was found at any score.")
        return
    best = scores.at_best_threshold()
    yield Finding(
        f"Use a score threshold of {number(scores.best_threshold)}.",
        f"It finds {percent(best['recall'])} of {objects}, and {percent(best['precision'])} of what it keeps is right.",
    )
    names = weakest_first(scores)
    strongest = scores.per_class[names[-1]].AP50
    weak = [name for name in names[: min(3, len(names) // 2)] if strongest != scores.per_class[name].AP50]
    if weak:
        listed = ", ".join(f"{short(name, 40)} ({number(scores.per_class[name].AP50)})" for name in weak)
        yield Finding(
            f"Weakest by AP50: {listed}.", f"The strongest class is {short(names[-1], 40)} ({number(strongest)})."
        )


def _about_errors(scores: Scores) -> Iterator[Finding]:
    kind = max(scores.errors, key=lambda kind: scores.errors[kind].cost or 0.0)
    cost = scores.errors[kind].cost or 0.0
    if cost >= 0.001:
        title, _, advice = ERROR_KINDS[kind]
        yield Finding(f"The largest kind of error is “{title.lower()}”.", f"It costs {number(cost)} of AP50. {advice}")
    if (rpn := scores.rpn) and (lost := rpn.lost_by_rpn + rpn.lost_by_roi_heads):
        yield Finding(
            f"The RPN proposes {percent(rpn.recall50)} of the objects.",
            f"Of {counted(lost, 'object')} never found, the RPN lost {rpn.lost_by_rpn:,} "
            f"and the RoI heads {rpn.lost_by_roi_heads:,}.",
        )


def _about_training(history: History) -> Iterator[Finding]:
    losses, precisions = series(history, "val_loss"), series(history, "AP")
    if len(losses) < 3:
        return
    lowest, last = min(losses, key=losses.__getitem__), max(losses)
    best = max(precisions, key=precisions.__getitem__, default=None)
    best_ap = "" if best is None else f" AP was highest at epoch {best}."
    outlook = (
        " AP is still rising, though."
        if best == last
        else f"{best_ap} That is overfitting: more data or --augment may help."
    )
    # One bad epoch is noise, so the last two must both be up.
    if min(list(losses.values())[-2:]) > _NOTICEABLE_RISE * losses[lowest]:
        yield Finding(
            "Validation loss has turned upward.",
            f"It rose from {number(losses[lowest])} at epoch {lowest} to {number(losses[last])} at epoch {last}."
            + outlook,
        )
    elif lowest == last:
        yield Finding("Validation loss is at its lowest so far.", f"It is {number(losses[last])}.{best_ap}")
    else:
        yield Finding(
            "Validation loss shows no lasting rise.",
            f"It is {number(losses[last])}; its lowest was {number(losses[lowest])}, at epoch {lowest}.{best_ap}",
        )


def _about_labels(scores: Scores) -> Iterator[Finding]:
    if scores.best_threshold is not None and (count := scores.at_threshold.unlabelled_count):
        yield Finding(
            f"{counted(count, 'confident detection')} where there is no label.",
            "Such detections are often objects that were left unlabelled; the most confident are shown below.",
        )


def _about_data(scores: Scores) -> Iterator[Finding]:
    sizes = [one.objects for one in scores.per_class.values()]
    if few := sum(0 < size < _FEW_OBJECTS for size in sizes):
        yield Finding(
            f"{counted(few, 'class')} with fewer than {_FEW_OBJECTS} objects.", "So few give only a rough score."
        )
    if absent := sizes.count(0):
        yield Finding(
            f"{counted(absent, 'class')} with no objects in these images.", "The means leave such classes out."
        )
    if scores.max_detections != DEFAULT_CAP:
        yield Finding(
            f"Scored with up to {counted(scores.max_detections, 'detection')} per image.",
            f"Published COCO scores allow {DEFAULT_CAP}.",
        )
