"""The table of docs/models.md: each preset's size and speed, and with --data-path, that it learns.

    python benchmarks/models.py [--data-path BCCD] [--models NAME ...]

The trial is cut down to what a CPU does in minutes: one epoch from ImageNet weights, small images, and few RoIs.
"""

import argparse
import contextlib
import io
import statistics
import sys
import tempfile
import timeit
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

import faster_rcnn
from faster_rcnn.models import build_model
from faster_rcnn.presets import PRESETS, find_preset, preset
from faster_rcnn.weights.initial import fetch, load_into


def size_and_speed(name: str) -> str:
    torch.manual_seed(0)
    model, image = build_model(preset(name), 21).eval(), torch.rand(3, 480, 640)
    load_into(model, fetch("imagenet", name), None)
    with torch.no_grad():
        seconds = statistics.median(timeit.repeat(lambda: model([image]), number=1, repeat=4)[1:])
    return f"{sum(p.numel() for p in model.parameters()) / 1e6:.1f} M parameters, {seconds:.2f} s per image"


def trial(name: str, data_path: Path, epochs: int, min_size: int) -> str:
    PRESETS[name] = replace(find_preset(name), settings=preset(name, rois=32, proposals=(200, 60)))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        options: dict[str, Any] = {"epochs": epochs, "batch_size": 2, "min_size": min_size}
        last = faster_rcnn.train(data_path=data_path, model=name, output_dir=folder, **options).history[-1]
    return f"validation AP {last['AP']:.3f}, AP50 {last['AP50']:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=[*PRESETS, "timm:resnet18.a1_in1k"])
    parser.add_argument("--data-path", type=Path, help="run the trial, in place of the timing")
    parser.add_argument("--epochs", type=int, default=1, help="of the trial")
    parser.add_argument("--min-size", type=int, default=192, help="in the trial")
    arguments = parser.parse_args()
    for name in arguments.models:
        if arguments.data_path:
            result = trial(name, arguments.data_path, arguments.epochs, arguments.min_size)
        else:
            result = size_and_speed(name)
        print(f"{name:28}{result}", flush=True)


if __name__ == "__main__":
    main()
