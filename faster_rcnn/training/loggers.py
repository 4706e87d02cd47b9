"""Callbacks that show a run after each epoch: a line, results.csv, the report, and TensorBoard's log."""

import math
from pathlib import Path
from typing import Any

from data_utils.log import log
from faster_rcnn.extras import import_extra
from faster_rcnn.options import to_plain
from faster_rcnn.report import write_report
from faster_rcnn.report.facts import data_facts, version_facts
from faster_rcnn.report.wording import number, sample_note
from faster_rcnn.training.planning import Plan
from train_utils.distributed import Group
from train_utils.loop import SCORE_COLUMNS
from train_utils.run_folder import write_results
from train_utils.state import State

MINUTES_BETWEEN_REPORTS = 0.5
MINUTES_BETWEEN_UNSCORED_REPORTS = 3  # under a time limit, when only the curves have grown


def loggers(plan: Plan, group: Group) -> list[object]:
    if not group.is_first:
        return []
    if plan.run.options.tensorboard:
        return [ReportLogger(plan, group), TensorBoardLogger(plan.folder)]
    return [ReportLogger(plan, group)]


class ReportLogger:
    def __init__(self, plan: Plan, group: Group) -> None:
        self.folder = plan.folder
        run, data = plan.run, plan.data
        how = {"transforms": run.transforms, "device": str(group.device), "processes": group.size}
        self.facts = {
            "Model": {"first weights": run.init} | to_plain(run.model_settings),
            "Recipe": to_plain(run.recipe) | how,
            "Data": data_facts(run.data, data.files) if run.data and data.files else {"in Python": run.fingerprints},
            "Versions": version_facts(),
        }
        self._subject = self._title = run.model_settings.name + (f" on {run.data.data_name}" if run.data else "")
        self._scored: dict[str, Any] = {"scores": None, "images": [], "detections": []}
        self._reported, self._val_images = -math.inf, len(data.val)

    def on_epoch_end(self, state: State) -> None:
        row = state.metrics
        write_results(self.folder, state.history)
        if state.validation:
            self._scored = {key: getattr(state.validation, key) for key in self._scored}
            sample = sample_note(state.history, self._val_images)
            self._title = f"{self._subject}, epoch {row['epoch']}" + (f", scored{sample}" if sample else "")
            scores = ", ".join(f"{name} {number(row[name])}" for name in ("AP", "AP50", "val_loss"))
            log.info(
                f"Epoch {row['epoch']}: {scores}{sample}" + ("" if state.evaluations_since_best else "  (best so far)")
            )
        pause = MINUTES_BETWEEN_REPORTS if state.validation else MINUTES_BETWEEN_UNSCORED_REPORTS
        if state.stop or row["minutes"] - self._reported >= pause:
            curves: dict[str, Any] = {"history": state.history, "step_history": state.step_history}
            write_report(self.folder, title=self._title, facts=self.facts, **curves, **self._scored)
            self._reported = row["minutes"]


class TensorBoardLogger:
    def __init__(self, folder: Path) -> None:
        self._board = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter(folder / "tensorboard")

    def on_epoch_end(self, state: State) -> None:
        for name, value in state.metrics.items():
            if isinstance(value, int | float) and name != "epoch":
                is_sampled = "val_sample" in state.metrics and name in (*SCORE_COLUMNS, "val_loss")
                self._board.add_scalar(f"{name} (sample)" if is_sampled else name, value, state.epoch)
        self._board.close()  # writes the events out; the next epoch opens it again
