"""Reading weight files safely, and fitting what they hold to a module."""

import argparse
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


def read_weights(path: Path) -> dict[str, Any]:
    """What `torch.save` wrote, provided that it is tensors and plain values: the file cannot run code."""
    # Older training scripts store their flags beside the weights. A Namespace is only a bag of values.
    with path.open("rb") as file, torch.serialization.safe_globals([argparse.Namespace]):
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file fails in a dozen ways, all with the same meaning
            raise ValueError(
                f"{path} is cut off, is not a PyTorch weights file, or holds more than tensors and plain values"
            ) from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, not named weights")
    return content


def load_part(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load every tensor of `module` from a `state` that may hold more, such as a classifier."""
    try:
        missing = module.load_state_dict(state, strict=False).missing_keys
    except RuntimeError as error:
        raise ValueError(f"the weights have other shapes: {str(error).splitlines()[1].strip()}") from error
    if missing:
        raise ValueError(f"the weights are another network's: {len(missing)} tensors are missing, such as {missing[0]}")


def accept_old_keys(module: nn.Module, old: str, new: str) -> None:
    """Let `module` load keys that match the pattern `old`: torchvision's published weights are spelled that way."""
    module.register_load_state_dict_pre_hook(partial(_rename_keys, old, new))


def _rename_keys(old: str, new: str, _: nn.Module, state: dict[str, Tensor], prefix: str, *__: object) -> None:
    for key in list(state):
        if key.startswith(prefix) and (match := re.fullmatch(old, key.removeprefix(prefix))):
            state[prefix + match.expand(new)] = state.pop(key)
