"""Optional dependencies."""

import importlib
from typing import Any

from data_utils.errors import UserError


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f'This needs the {extra} extra. In the project\'s folder, run: pip install ".[{extra}]"'
        ) from error
