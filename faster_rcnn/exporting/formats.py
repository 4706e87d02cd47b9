"""Tracing a model into the bytes of an ONNX or TorchScript file, and running those bytes."""

import io
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from data_utils.records import Detections
from faster_rcnn.exporting.graph import SingleImageDetector
from faster_rcnn.extras import import_extra
from faster_rcnn.inference.onnx_engine import METADATA_KEY, OUTPUTS, session
from network_files import FasterRCNN

OPSET = 17
Runner = Callable[[np.ndarray], Detections]


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence tracing, which warns of every constant and of its own age.

    The check of the finished file is what counts.
    """
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        yield


def to_onnx(model: FasterRCNN, example: np.ndarray, facts: Mapping[str, Any]) -> tuple[bytes, Runner]:
    onnx = import_extra("onnx", "onnx")
    file = io.BytesIO()
    axes = {"image": {0: "height", 1: "width"}} | {name: {0: "detections"} for name in OUTPUTS}
    with _quietly():
        torch.onnx.export(
            SingleImageDetector(model).eval(),
            (torch.tensor(example),),
            file,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=OUTPUTS,
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )
    graph = onnx.load_from_string(file.getvalue())
    onnx.helper.set_model_props(graph, {METADATA_KEY: json.dumps(facts)})
    content = graph.SerializeToString()
    loaded = session(content)
    return content, lambda image: Detections(*loaded.run(OUTPUTS, {"image": image}))


def to_torchscript(model: FasterRCNN, example: np.ndarray, facts: Mapping[str, Any]) -> tuple[bytes, Runner]:
    file = io.BytesIO()
    with _quietly():
        graph = SingleImageDetector(model).eval().requires_grad_(False)
        traced = torch.jit.trace(graph, torch.tensor(example), check_trace=False)
        torch.jit.save(traced, file, _extra_files={METADATA_KEY: json.dumps(facts)})
        loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    return file.getvalue(), lambda image: Detections(*(output.numpy() for output in loaded(torch.tensor(image))))
