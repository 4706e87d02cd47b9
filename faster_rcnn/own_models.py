"""A model of the user's own: a module, a function that builds one, or a file with `create_model(num_classes)`.

A checkpoint holds no code, and loading one runs none. It only records the name of its model's file.
"""

import ast
import os
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from data_utils.errors import BadFile, UserError

if TYPE_CHECKING:
    from torch import nn

FUNCTION = "create_model"
OwnModel: TypeAlias = "nn.Module | Callable[[int], nn.Module]"
ModelArgument: TypeAlias = "str | os.PathLike[str] | OwnModel | None"  # what `model=` takes


@dataclass(frozen=True)
class ModelFile:
    """Builds a model with the `create_model` of a Python file."""

    path: Path

    def __call__(self, num_classes: int) -> "nn.Module":
        if not self.path.is_file():
            raise UserError(f"There is no file {self.path}. --model takes a preset's name, or a Python file.")
        folder = str(self.path.resolve().parent)
        if folder not in sys.path:  # for the file's own imports
            sys.path.append(folder)
        create_model = runpy.run_path(str(self.path)).get(FUNCTION)
        if not callable(create_model) or create_model.__module__.startswith("faster_rcnn."):
            raise BadFile(self.path, f"should define {FUNCTION}(num_classes), which returns the detector")
        return create_model(num_classes)


def is_model_file(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".py"


def is_module(model: object) -> bool:
    """Tell a built model from a name, a function or a class, without importing torch."""
    return hasattr(model, "state_dict") and not isinstance(model, type)


def own_and_name(model: ModelArgument) -> tuple["OwnModel | None", str | None]:
    """Split a `model=` argument into the user's own model and a preset's name, of which at most one is set."""
    if model is None or callable(model):
        return model, None
    if is_model_file(model):
        return ModelFile(Path(str(model)).expanduser()), None
    return None, str(model)


def built(model: Any, num_classes: int) -> "nn.Module":
    """Return a module as it is, or call a function with `num_classes`, which counts the background."""
    module = model if is_module(model) else model(num_classes)
    if not is_module(module):
        raise UserError(f"{file_name(model) or 'The model function'} returned a {type(module).__name__}, not a model.")
    return module


def file_name(model: object) -> str | None:
    """Return the name of the file that --model would take to build this model, if there is one."""
    if isinstance(model, ModelFile):
        return model.path.name
    code = getattr(model, "__code__", None)
    if code and code.co_name == FUNCTION and is_model_file(code.co_filename):
        return Path(code.co_filename).name
    return None


def training_script(folder: Path, name: str) -> ModelFile | None:
    """Find the file of this name directly in `folder`, provided that it defines `create_model`. It is not run."""
    path = folder / Path(name).name
    if not (is_model_file(path) and path.is_file()):
        return None
    statements = ast.parse(path.read_bytes(), str(path)).body
    defines_it = any(isinstance(one, ast.FunctionDef) and one.name == FUNCTION for one in statements)
    return ModelFile(path) if defines_it else None
