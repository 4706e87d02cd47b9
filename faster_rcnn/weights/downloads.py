"""Pretrained weights: a file that the user has placed, or else a download."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from pathlib import Path

from torch import Tensor

from backbone import pretrained
from backbone.weights import read_weights
from data_utils.errors import UserError

MIRROR = "set the environment variable HF_ENDPOINT to a mirror of Hugging Face that you can reach"


class OfflineError(UserError):
    """Weights could not be downloaded, since this machine has no connection. Its cause says what was seen."""


@dataclass(frozen=True)
class Download:
    file: str | None  # comes first, if the user has placed it as backbone/<file>
    origin: str
    fetch: Callable[[], dict[str, Tensor]]
    file_url: str = ""  # where that file is published
    branch: str = ""  # its keys' prefix, in a backbone of several networks

    @staticmethod
    def from_hub(file: str, file_url: str, repository: str) -> "Download":
        return Download(file, f"huggingface.co/{repository}", partial(pretrained.from_hub, repository), file_url)

    @staticmethod
    def from_url(file: str, url: str) -> "Download":
        return Download(file, url, partial(pretrained.from_url, url), url)

    def load(self, otherwise: str) -> tuple[str, dict[str, Tensor]]:
        """Return where the weights came from, and their tensors. `otherwise` tells the user how to do without them."""
        placed = pretrained.placed_file(self.file) if self.file else None
        try:
            return (str(placed), read_weights(placed)) if placed else (self.origin, self.fetch())
        except pretrained.DamagedDownload as error:
            raise UserError(str(error)) from error
        except (OSError, ValueError, HTTPException) as error:
            place = f"{self.file_url} as {placed or Path('backbone', self.file or '').resolve()}"
            if placed:
                raise UserError(f"{error}.\nSave {place}, or remove that file to have them downloaded.") from error
            ways = [] if self.origin == self.file_url else [MIRROR]
            if self.file:
                ways.append(f"save {place}")
            advice = "".join(f"\n  - {way}" for way in (*ways, otherwise))
            cause = str(error).partition("\n")[0]
            kind = OfflineError if isinstance(error, pretrained.Offline) else UserError
            raise kind(f"{self.origin} could not be downloaded ({cause}). Try again, or{advice}") from error
