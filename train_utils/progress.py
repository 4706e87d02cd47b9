"""A progress bar on a terminal, and a plain line now and then anywhere else."""

import sys
import time
from typing import Self

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 30


class Progress:
    """`brief` is for short side jobs: their bar vanishes, and they print no closing line."""

    def __init__(self, title: str, total: int | None, done: int = 0, show: bool = True, brief: bool = False) -> None:
        self._title, self._total, self._first, self._done, self._note = title, total, done, done, ""
        self._brief = brief
        self._lines = show and not sys.stderr.isatty()
        self._started = self._last_line = time.monotonic()
        self._bar = tqdm(
            desc=title, total=total, initial=done, disable=self._lines or not show, leave=False, dynamic_ncols=True
        )

    def advance(self, note: str = "") -> None:
        self._done += 1
        self._note = note
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update()
        if self._lines and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._print_line()

    def say(self, text: str) -> None:
        """Print above the bar."""
        self._bar.write(text, file=sys.stderr)

    def _print_line(self) -> None:
        self._last_line = time.monotonic()
        place, seconds = str(self._done), self._last_line - self._started
        if self._total == self._done:
            place += f"/{self._total} in {tqdm.format_interval(seconds)}"
        elif self._total:
            left = seconds / (self._done - self._first) * (self._total - self._done)
            place += f"/{self._total}, {tqdm.format_interval(left)} left"
        print(f"{self._title}: {place}  {self._note}".rstrip(), flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        if self._lines and not self._brief and self._done > self._first:
            self._print_line()
