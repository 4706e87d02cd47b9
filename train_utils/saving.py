"""When a run saves a checkpoint, and under which name."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from data_utils.io.atomic import remove
from train_utils.run_folder import BEST, LAST
from train_utils.state import State
from train_utils.time_limit import Clock


@dataclass
class Checkpoints:
    write: Callable[[State, Path], None]
    folder: Path
    clock: Clock
    minutes: float  # between two saves within an epoch
    keep_epochs: int | None  # as in the recipe
    _saved_at: float = 0

    def save_last(self, state: State) -> None:
        self._save(state, LAST)

    def save_if_due(self, state: State) -> None:
        if self.clock.seconds - self._saved_at >= self.minutes * 60:
            self._save(state, LAST)

    def save_epoch(self, state: State) -> None:
        """Save an epoch that was scored: as the best if it is, under its number if the recipe keeps it, and as last."""
        if state.metrics["AP"] in (None, state.best_ap):
            self._save(state, BEST)
        if self.keep_epochs != 0 and state.is_first:
            name = f"epoch-{state.epoch:03}.pth"
            self._save(state, name)
            earlier = [f"epoch-{row['epoch']:03.0f}.pth" for row in state.history[:-1] if row["AP"] is not None]
            if self.keep_epochs is not None:
                for old in set([*earlier, name][: -self.keep_epochs]) - {name}:
                    remove(self.folder / old)
        self._save(state, LAST)

    def _save(self, state: State, name: str) -> None:
        state.seconds = self._saved_at = self.clock.seconds
        if state.is_first:
            self.write(state, self.folder / name)
