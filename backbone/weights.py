"""Reading weight files safely, and fitting what they hold to a module."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class _ScalarType:
    """Stands in for a pickled numpy dtype, so that no unpickling code of numpy's runs."""

    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = f"{state[1]}{self.code}"  # with its byte order


def _scalar(kind: _ScalarType, content: bytes) -> Any:
    return np.frombuffer(content, str(kind.code)).item()


# Training scripts store their flags and their best score beside the weights. A Namespace is only a bag of values.
_HARMLESS: list[Any] = [argparse.Namespace, (_ScalarType, "numpy.dtype")]
_HARMLESS += [(_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]


def read_weights(path: Path) -> dict[str, Any]:
    """Read what `torch.save` wrote, provided that it is tensors and plain values: the file cannot run code."""
    with path.open("rb") as file, torch.serialization.safe_globals(_HARMLESS):
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file fails in a dozen ways, all with the same meaning
            if "legacy .tar format" in str(error):  # such as resnet50-19c8e357.pth
                raise ValueError(f"{path} is in PyTorch's legacy .tar format, which cannot be loaded safely") from error
            if kind := re.search(r"GLOBAL ([\w.]+)", str(error)):
                raise ValueError(f"{path} holds more than tensors and plain values: a {kind[1]}") from error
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


def with_current_keys(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Update the keys of the pyramid and of the RPN's head, which torchvision's published weights spell as in 2019."""
    return {_current(key): value for key, value in state.items()}


def accept_old_keys(module: nn.Module) -> None:
    """Let `module` load such keys."""
    module.register_load_state_dict_pre_hook(_rename_keys)


def _current(key: str) -> str:
    key = re.sub(r"((inner|layer)_blocks\.\d+)\.(weight|bias)$", r"\1.0.\3", key)
    return re.sub(r"^(rpn\.head\.)?conv\.(weight|bias)$", r"\1conv.0.0.\2", key)


def _rename_keys(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: object) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        state[prefix + _current(key.removeprefix(prefix))] = state.pop(key)
