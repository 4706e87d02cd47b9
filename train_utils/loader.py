"""Loading and augmenting images ahead of the model, and getting them onto its device."""

import multiprocessing
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2.functional import get_size, pil_to_tensor, to_image

from data_utils.errors import BadFile
from data_utils.images.decoding import to_rgb
from data_utils.log import warn_once
from data_utils.problems import count
from train_utils.batches import MicroBatch, seed_for
from train_utils.randomness import seed_cpu_generators
from train_utils.spawning import ByFile, CannotBeSent, DryRunPickler, pickled, starting_children
from train_utils.transforms import Target, Transform, corners, on_canvas, select


class Batch(NamedTuple):
    part: MicroBatch  # without the images that could not be loaded; if none is left, blanks stand in with no share
    images: list[Tensor]  # [3, H, W]
    targets: list[Target]
    failures: tuple[str, ...] = ()  # why they could not. Raised in one process, these would leave the others waiting.

    @staticmethod
    def of(part: MicroBatch, items: Iterable[tuple[Any, Target]], failures: Sequence[str] = ()) -> "Batch":
        """Make a batch of PIL images or tensors, and their targets."""
        nothing = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}
        batch = Batch(part, [], [], tuple(failures))
        for image, target in list(items) or [(torch.zeros(3, 64, 64), nothing)] * 2:  # batch norm needs two values
            boxes = corners(target)
            whole = ~(boxes[:, 2:] == boxes[:, :2]).any(dim=1)  # a crop, or float32, can leave a box no width
            plain = {**target, "boxes": boxes, "labels": torch.as_tensor(target["labels"])}
            rgb = _rgb(image)
            batch.images.append(pil_to_tensor(rgb) if isinstance(rgb, Image.Image) else rgb)
            batch.targets.append(plain if whole.all() else select(plain, whole))
        return batch

    def to(self, device: torch.device, stream: torch.cuda.Stream | None = None) -> "Batch":
        """Move the batch to a device.

        Images travel as uint8 and arrive as floats, and a `stream` lets that overlap other work.
        """

        def moved(tensor: Tensor) -> Tensor:
            if stream is None:
                return tensor.to(device, non_blocking=device.type == "cuda")
            with torch.cuda.stream(stream):
                tensor = tensor.to(device, non_blocking=True)
            tensor.record_stream(torch.cuda.current_stream(device))
            return tensor

        images, targets = _map_tensors(moved, [self.images, self.targets])
        if stream is not None:
            torch.cuda.current_stream(device).wait_stream(stream)
        return self._replace(images=[i / 255 if i.dtype == torch.uint8 else i for i in images], targets=targets)


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `function` to each tensor in nested lists, tuples and dicts."""
    if isinstance(value, dict):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def _rgb(image: Any) -> Any:
    """Return a PIL image in RGB, or a [3, H, W] tensor. An array is taken to be [H, W, 3]."""
    if isinstance(image, Image.Image):
        return image if image.mode == "RGB" else to_rgb(image)
    return (image if isinstance(image, Tensor) else to_image(image)).as_subclass(Tensor)


@dataclass
class Source:
    """A data set of (image, target), with the augmentation for it."""

    dataset: Any
    transform: Transform | None = None
    seed: int = 0

    def batch(self, part: MicroBatch) -> Batch:
        items, failures = {}, []
        for index in part.indices:
            seed_cpu_generators(seed_for(self.seed, part.epoch, index))  # no matter who loads it, or when
            try:
                image, target = self.dataset[index]
                if (torch.as_tensor(target["labels"]) < 1).any():
                    raise BadFile(f"item {index}", "has a label below 1, but 0 is the background's")
            except BadFile as error:
                failures.append(str(error))
                continue
            if self.transform:
                image = _rgb(image)
                image, target = self.transform(image, on_canvas(target, get_size(image)))
            items[index] = image, target
        share = part.share * (len(items) / len(part.indices))
        return Batch.of(replace(part, indices=list(items), share=share), items.values(), failures)


Step = list[MicroBatch]
Request = tuple[str, Step | None]  # a source's name, and a step of it; None after its last


@dataclass(eq=False)
class _Stream:
    source: str
    steps: Iterator[Step]
    loaded: deque[list[Batch] | None] = field(default_factory=deque)


class Loader:
    """Loads ahead from named sources, all with one set of worker processes. Close it to end them.

    Where workers are spawned, as on Windows and macOS, each takes seconds to start and holds a copy of PyTorch. So
    they start once, and serve training and evaluation in turn.
    """

    def __init__(self, device: torch.device, workers: int, **sources: Source) -> None:
        self.device, self.workers, self._sources = device, workers, _Sources(sources)
        self._uploads = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pending: deque[tuple[_Stream, Step | None]] = deque()  # with the workers, oldest first
        self._results: Any = None
        self._processes: list[Any] = []
        self._child_handler: Any = None  # of SIGCHLD, while ours is in its place

    def load(self, source: str, steps: Iterable[Step]) -> Iterator[list[Batch]]:
        """Yield each step's batches, on the device. A worker that dies is a failure of the step that was due."""
        stream = _Stream(source, iter(steps))
        while True:
            self._reading = stream
            while not stream.loaded:
                self._receive()
            if (batches := stream.loaded.popleft()) is None:
                return
            yield [batch.to(self.device, self._uploads) for batch in batches]

    def close(self) -> None:
        self._results = None  # torch then asks the workers to end, unless a traceback still holds on to it
        for process in self._processes:  # they ignore the SIGTERM that they would get at exit
            process.kill()
            process.join()
        self._processes = []
        if self._child_handler is not None:
            signal.signal(signal.SIGCHLD, self._child_handler)
            self._child_handler = None

    def _receive(self) -> None:
        if self._results is None:
            self._start()
        try:
            batches = next(self._results)
        except (RuntimeError, OSError, EOFError):
            dead = self._processes and wait([process.sentinel for process in self._processes], timeout=1)
            if not dead:
                raise
            self.close()  # new workers take over from the next step
            cause = f"{count(len(dead), 'loader worker')} died, perhaps for lack of memory; try fewer --workers"
            step = self._pending[0][1]
            batches = step and [Batch.of(MicroBatch(part.epoch, [], 0), [], [cause]) for part in step]
        self._pending.popleft()[0].loaded.append(batches)

    def _requests(self, unanswered: Sequence[tuple[_Stream, Step | None]]) -> Iterator[Request]:
        """Yield a request whenever the DataLoader hands out a result. Each is for the stream that is being read."""
        yield from ((stream.source, step) for stream, step in unanswered)
        while True:
            self._pending.append((self._reading, step := next(self._reading.steps, None)))
            yield self._reading.source, step

    def _start(self) -> None:
        sources: Any = self._sources
        starting: AbstractContextManager[None] = nullcontext()
        if self.workers and (method := multiprocessing.get_start_method()) != "fork":
            try:
                starting, sources = starting_children(pickled(sources, DryRunPickler)), ByFile(sources)
            except CannotBeSent as error:
                warn_once(f"Loading without workers, since the data or its transforms cannot be sent: {error}.")
                self.workers = 0
            if method == "forkserver":  # then PyTorch is imported once for all of them
                multiprocessing.set_forkserver_preload([__name__])
        options: dict[str, Any] = {"num_workers": self.workers, "pin_memory": self.device.type == "cuda"}
        options |= {"collate_fn": _unchanged, "worker_init_fn": _ignore_stop_signals}
        others = multiprocessing.active_children()
        with starting:
            self._results = iter(DataLoader(sources, None, sampler=self._requests([*self._pending]), **options))
        self._processes = [process for process in multiprocessing.active_children() if process not in others]
        if self.workers and hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
            # Or torch would report a worker's death from its signal handler, perhaps half-way through an update.
            self._child_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)


@dataclass
class _Sources(Dataset[list[Batch] | None]):
    by_name: dict[str, Source]

    def __getitem__(self, request: Request) -> list[Batch] | None:
        name, step = request
        return None if step is None else [self.by_name[name].batch(part) for part in step]


def _unchanged(batches: Any) -> Any:
    return batches


def _ignore_stop_signals(_worker: int) -> None:
    """Keep a worker alive through Ctrl-C and SIGTERM, since the main process needs it until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
