"""A progress bar on a terminal, and a plain line now and then anywhere else."""

import logging
import sys
import time

from tqdm import tqdm

from data_utils.log import log

SECONDS_BETWEEN_LINES = 30


class ProgressBar:
    """Shows a job's progress. With `every`, it prints a line after that many steps, on a terminal too."""

    def __init__(
        self, title: str, total: int | None, done: int = 0, show: bool = True, every: int | None = None
    ) -> None:
        self._title, self._total, self._first, self._done, self._every, self._note = title, total, done, done, every, ""
        self._show = show and log.isEnabledFor(logging.INFO)
        self._lines = self._show and (every is not None or not sys.stderr.isatty())
        self._started = self._last_line = time.monotonic()
        hidden = self._lines or not self._show
        self._bar = tqdm(desc=title, total=total, initial=done, disable=hidden, leave=False, dynamic_ncols=True)

    def advance(self, note: str = "") -> None:
        self._done, self._note = self._done + 1, note
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update()
        waited = time.monotonic() - self._last_line
        due = self._done % self._every == 0 if self._every else waited >= SECONDS_BETWEEN_LINES
        if self._lines and due and self._done != self._total:
            self._print_line()

    def _print_line(self) -> None:
        self._last_line = time.monotonic()
        place, seconds = str(self._done), self._last_line - self._started
        if self._total == self._done:
            place += f"/{self._total} in {tqdm.format_interval(seconds)}"
        elif self._total:
            left = seconds / (self._done - self._first) * (self._total - self._done)
            place += f"/{self._total}, {tqdm.format_interval(left)} left"
        log.info(f"{self._title}: {place}  {self._note}".rstrip())

    def close(self) -> None:
        """Remove the bar. A job with something to note ends in a line, and a short side job just vanishes."""
        self._bar.close()
        if self._lines and self._note:
            self._print_line()
