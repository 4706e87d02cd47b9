"""Whether memory stays flat over a thousand image shapes, and what an image with 2,000 boxes adds. Linux only.

python benchmarks/memory.py
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from faster_rcnn import create_model


def megabytes(field: str) -> float:
    """Read this process's memory: VmRSS is its size now, and VmHWM its peak. (getrusage would include the parent's.)"""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def many_shapes() -> None:
    model = create_model("mobilenet_v2_fpn", 21).eval()
    for number, (height, width) in enumerate(torch.randint(200, 900, (1000, 2)).tolist(), start=1):
        with torch.no_grad():
            model([torch.rand(3, height, width)])
        if number in (100, 500, 1000):
            print(f"mobilenet_v2_fpn after {number} shapes: {megabytes('VmRSS'):.0f} MB", flush=True)


def many_boxes() -> None:
    model, peaks = create_model("resnet50_fpn", 21, norm="live"), []
    for count in (5, 5, 2000):
        corners = torch.rand(count, 2) * 440
        target = {"boxes": torch.cat([corners, corners + 30], dim=1), "labels": torch.ones(count, dtype=torch.int64)}
        torch.stack([*model([torch.rand(3, 480, 640)], [target]).values()]).sum().backward()
        peaks.append(megabytes("VmHWM"))
    print(f"resnet50_fpn, a training step with 2,000 boxes: {peaks[2] - peaks[1]:.0f} MB more than with 5")


if __name__ == "__main__":
    torch.manual_seed(0)
    many_shapes()
    many_boxes()
