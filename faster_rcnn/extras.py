"""Optional dependencies."""

import importlib
from typing import Any

from data_utils.errors import UserError


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f'This needs the package {error.name}. In the project\'s folder, run: pip install ".[{extra}]"'
        ) from error
