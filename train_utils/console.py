"""The losses of a running epoch, on the console."""

from collections.abc import Callable
from dataclasses import dataclass

from train_utils.progress import ProgressBar
from train_utils.state import State

LOSS_NAMES = {
    "loss_classifier": "class",
    "loss_box_reg": "box",
    "loss_objectness": "objectness",
    "loss_rpn_box_reg": "rpn box",
}


@dataclass
class Console:
    """Shows the losses in a progress bar over each epoch; or, with `every`, in a line after that many steps."""

    every: int | None = None
    epochs: int | None = None
    note: Callable[[], list[str]] = list
    epoch: int | None = None  # in place of the state's
    bar: ProgressBar | None = None

    def show(self, state: State) -> None:
        if self.bar is None:
            title = f"Epoch {state.epoch if self.epoch is None else self.epoch}"
            if self.epochs:
                title += f"/{self.epochs}"
            done = (state.step - 1) % state.steps_per_epoch
            self.bar = ProgressBar(title, state.steps_per_epoch, done, state.is_first, self.every)
        means = state.mean_losses()
        losses = [f"{LOSS_NAMES.get(name, name)} {loss:.3f}" for name, loss in means.items() if loss is not None]
        self.bar.advance(", ".join([*losses, f"lr {state.lr:.2g}", *self.note()]))

    def end_epoch(self) -> None:
        if self.bar:
            self.bar.close()
        self.bar = None
