"""Replaying a detector's inference as a CUDA graph, while the same shape comes again and again, as in a video.

A graph is recorded on one batch, and runs beside the eager pass on the next. It is used only once the two agree.
"""

import threading
from collections.abc import Hashable, Mapping
from dataclasses import astuple, is_dataclass
from functools import cache
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from network_files.boxes import PaddedBoxes
from network_files.fast.cuda_graph import CudaGraph
from network_files.fast.fixed_shapes import NotFixed, fixed_shapes
from network_files.fast.guard import is_ours, is_unchanged
from network_files.fast.trial import first_line, log
from network_files.faster_rcnn_framework import FasterRCNNBase, Stages
from network_files.image_list import ImageList

RECORDERS: dict[str, Any] = {"cuda": CudaGraph}  # by the device's type
REPEATS = 8  # in a row, before a shape is recorded; by then the Triton kernels have had their trials
CHANCES = 3  # to agree with the eager pass: rounding can flip the odd box in NMS
STRAY_SHARE = 0.04  # of the detections may have no counterpart in the other result

Detections = list[dict[str, Tensor]]


class Recording:
    """The graph of a model's `stages` on one shape, with the tensors at whose addresses it reads and writes."""

    def __init__(self, model: FasterRCNNBase, batch: ImageList, key: Hashable) -> None:
        self.key, self.is_proven, self.chances = key, False, CHANCES
        self.batch = ImageList(batch.tensors.clone(), batch.image_sizes)
        self.batch.limits = batch.limits.clone()

        def work() -> None:
            with fixed_shapes() as self.fixed:
                self.stages = model.stages(self.batch, None)
            self.is_valid = torch.stack(self.fixed.assumptions).all()

        device = batch.tensors.device
        dtype, enabled = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        # With autocast's cache, the graph would read weights that were cast before it, and are gone after it.
        with torch.autocast(device.type, dtype, enabled, cache_enabled=False):
            torch.clear_autocast_cache()
            self.graph = RECORDERS[device.type](work, device)
        # The graph reads what the layers have cached, such as anchors, even after they have replaced it.
        self.cached = [dict(vars(layer)) for layer in model.modules()]

    def replay(self, batch: ImageList) -> Stages | None:
        """Detect objects in `batch`. Returns None if it does not fit the fixed shapes, or its scores are not finite."""
        self.batch.tensors.copy_(batch.tensors)
        self.batch.limits.copy_(batch.limits)
        self.graph.replay()
        if not self.is_valid:
            return None
        detections = []
        for padded in self.stages.detections:
            count = int(padded["labels"].count_nonzero())
            detections.append({name: rows[:count].clone() for name, rows in padded.items()})
        proposals = self.stages.proposals
        return Stages(PaddedBoxes(proposals.boxes.clone(), proposals.valid.clone()), detections, {})


class Replayer:
    """Holds the one graph of this process, and decides when to record, use and drop it."""

    def __init__(self) -> None:
        self.recording: Recording | None = None
        self.replays = 0
        self._last_key: Hashable = None
        self._repeats = 0
        self._refused: set[Hashable] = set()
        self._lock = threading.RLock()

    @torch.inference_mode(False)  # a later call may write to the graph's inputs outside inference mode
    @torch.no_grad()
    def stages(self, model: FasterRCNNBase, batch: ImageList, _truth: None) -> Stages:
        """Compute `model.stages(batch, None)` in evaluation mode."""
        if (key := _graph_key(model, batch)) is None:
            return model.stages(batch, None)
        with self._lock:
            self._repeats = self._repeats + 1 if key == self._last_key else 1
            self._last_key = key
            if self.recording and self.recording.key == key:
                return self._replay(self.recording, model, batch)
            stages = model.stages(batch, None)
            if self._repeats >= REPEATS and key not in self._refused:
                self._record(model, batch, key)
            return stages

    def release(self) -> None:
        """Destroy the graph, and so free its memory."""
        with self._lock:
            self.recording = None

    def _record(self, model: FasterRCNNBase, batch: ImageList, key: Hashable) -> None:
        self.release()
        try:
            self.recording = Recording(model, batch, key)
        except NotFixed as error:
            self._refuse(key, str(error))
        except RuntimeError as error:  # whatever it was, the eager pass has just worked
            self._refuse(key, f"recording it failed ({first_line(error)})")

    def _replay(self, recording: Recording, model: FasterRCNNBase, batch: ImageList) -> Stages:
        replayed = recording.replay(batch)
        if replayed is not None and recording.is_proven:
            self.replays += 1
            return replayed
        eager = model.stages(batch, None)
        if replayed is not None and _agree(replayed.detections, eager.detections):
            recording.is_proven = True
        elif not recording.is_proven:
            recording.chances -= 1
            if not recording.chances:
                too_many = "these images have too many boxes for its fixed shapes"
                self._refuse(recording.key, too_many if replayed is None else "its result differs from the eager one")
        return eager

    def _refuse(self, key: Hashable, cause: str) -> None:
        self.release()
        self._refused.add(key)
        _say_once(cause)


replayer = Replayer()


@cache
def _say_once(cause: str) -> None:
    log.info(f"The model runs without a CUDA graph: {cause}.")


def _graph_key(model: FasterRCNNBase, batch: ImageList) -> Hashable:
    """Collect what a graph bakes in: shapes, settings and the weights' addresses. Returns None if it allows none."""
    images = batch.tensors
    kind = images.device.type
    if kind not in RECORDERS:
        _say_once(f"it is on {images.device}")
        return None
    layers: list[nn.Module] = [model, *model.backbone.modules(), *model.rpn.modules(), *model.roi_heads.modules()]
    key: list[Any] = [images.shape, images.dtype, images.device]
    key += [torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)]
    for layer in layers:
        key.append(type(layer))
        settings = (value for name, value in vars(layer).items() if name[0] != "_" and not name.endswith("_loss"))
        key += map(_hashable, settings)
    key += [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
    if _UNKNOWN in key or not is_unchanged(layers):
        _say_once("it has changed layers or hooks, which a graph would not call")
        return None
    return tuple(key)


_PLAIN = {bool, int, float, str, tuple, type(None)}
_UNKNOWN = object()


def _hashable(setting: Any) -> Hashable:
    """Turn a setting into a key. A function, or any other object of the user's, could do something else each time."""
    if type(setting) in _PLAIN:
        return setting
    if isinstance(setting, list):
        return tuple(item.data_ptr() if isinstance(item, Tensor) else repr(item) for item in setting)
    if isinstance(setting, Mapping | Number):
        return repr(setting)
    if is_dataclass(setting) and not isinstance(setting, type) and is_ours(type(setting)):
        return astuple(setting)
    return _UNKNOWN


def _agree(replayed: Detections, eager: Detections) -> bool:
    """Tell whether nearly every detection has its like in the other result. Equal scores may come in any order."""

    def rows(detections: Detections) -> Tensor:
        """Scale the detections so that 1 is what may differ: a pixel, or 0.01 of a score."""
        tables = []
        for image, found in enumerate(detections):
            place = torch.full_like(found["labels"], image)
            tables.append(torch.column_stack([found["boxes"], 100 * found["scores"], 2 * found["labels"], 2 * place]))
        return torch.cat(tables)

    alike = (rows(replayed)[:, None] - rows(eager)).abs().amax(dim=2) <= 1
    strays = (~alike.any(dim=0)).sum() + (~alike.any(dim=1)).sum()
    return bool(strays <= STRAY_SHARE * alike.shape[1])
