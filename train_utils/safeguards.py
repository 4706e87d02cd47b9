"""Keeping bad data and a diverging loss from spoiling a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from data_utils.errors import UserError
from data_utils.log import log, warn_once
from data_utils.problems import listed
from train_utils.loader import Batch
from train_utils.state import State
from train_utils.stop_signals import DataLost

MAX_SKIPS_IN_A_ROW = 5
MAX_EMPTY_STEPS = 10  # in a row: not some files are gone, but their disk


@dataclass
class Guard:
    """Ends a run whose loss stays not finite, or whose images cannot be loaded any more."""

    name_of: Callable[[int], str]  # an image's
    skip_bad_files: bool = False
    _skips: int = 0
    _empty_steps: int = 0
    _excused: set[str] = field(default_factory=set)

    def has_lost_data(self, state: State) -> bool:
        """Tell whether this step lacks images that the run may not do without."""
        if state.step == 0 and state.is_first:
            _warn_of_other_units(state.batches[0])
        has_images = any(batch.part.indices for batch in state.batches)
        self._empty_steps = 0 if has_images else self._empty_steps + 1
        failures = [failure for batch in state.batches for failure in batch.failures]
        if failures and (not self.skip_bad_files or self._empty_steps >= MAX_EMPTY_STEPS):
            return True
        self.excuse(failures)
        return False

    def raise_data_lost(self, state: State) -> None:
        """Raise `DataLost` with the failures of all processes, which must all call this."""
        failures = state.trainer.group.gather([failure for batch in state.batches for failure in batch.failures])
        raise DataLost(listed([failure for own in failures for failure in own]))

    def excuse(self, failures: Sequence[str], too_many: bool = False) -> None:
        """Skip images that could not be loaded if --skip-bad-files allows it, and otherwise raise `DataLost`."""
        if too_many or (failures and not self.skip_bad_files):
            raise DataLost(listed(failures))
        for failure in set(failures) - self._excused:
            self._excused.add(failure)
            log.warning(f"Skipped: {failure}")

    def check_finite(self, state: State) -> None:
        """Name the images of a step that was not finite, and end the run after several in a row."""
        self._skips = 0 if state.finite else self._skips + 1
        if not state.finite:
            mine = [self.name_of(index) for batch in state.batches if batch.part.share for index in batch.part.indices]
            names = ", ".join(name for part in state.trainer.group.gather(mine) for name in part)
            if state.is_first:
                log.warning(f"Skipped step {state.step}: its loss or gradient is not finite. Images: {names}")
        if self._skips >= MAX_SKIPS_IN_A_ROW:
            raise UserError(
                f"The loss or its gradient was not finite in {self._skips} steps in a row, so training has stopped. "
                "None of them reached the weights or a checkpoint. Start again with a lower --lr; on a GPU, --no-amp "
                "may help too. If the same images keep being named, look at their labels."
            )


def _warn_of_other_units(batch: Batch) -> None:
    """Warn of pixels or boxes in unusual units. A model may be built for them, so they are no error."""
    low, high = min(image.min() for image in batch.images), max(image.max() for image in batch.images)
    if low < -0.5 or high > 1.5:
        warn_once(f"Pixels run from {low:.1f} to {high:.1f}. A detector takes 0 to 1, and normalises them itself.")
    if 0 < max((target["boxes"].max() for target in batch.targets if len(target["boxes"])), default=0) <= 1:
        warn_once("All boxes of the first batch lie between 0 and 1. A detector takes them in pixels.")
