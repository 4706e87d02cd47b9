"""Time and memory of reading a large data set: python benchmarks/data_scale.py [--images 17000 170000]

The images are tiny, so this measures what grows with their number. Decoding real photos comes on top of a
first start, and not of a cached one. Linux only, since it reads a worker's memory from /proc.
"""

import argparse
import io
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from data_utils.classes import VOC_CLASSES
from data_utils.dataset import load_for_training
from data_utils.image_set import ImageSet
from data_utils.io.scan import SETTLED_SECONDS
from data_utils.settings import DataSettings


def write_data(folder: Path, images: int) -> None:
    """Write VOC data with 1 to 4 boxes an image (VOC 2012 has 2.4), half in train and half in val."""
    chance = random.Random(0)
    for name in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (folder / name).mkdir(parents=True)
    stems = [f"{n:07d}" for n in range(images)]
    for stem in stems:
        jpeg = io.BytesIO()
        Image.frombytes("RGB", (8, 6), chance.randbytes(144)).resize((64, 48)).save(jpeg, "JPEG")
        (folder / "JPEGImages" / f"{stem}.jpg").write_bytes(jpeg.getvalue())
        objects = "".join(
            f"<object><name>{chance.choice(VOC_CLASSES)}</name><difficult>0</difficult><bndbox>"
            f"<xmin>{chance.randrange(30)}</xmin><ymin>{chance.randrange(20)}</ymin><xmax>60</xmax><ymax>40</ymax>"
            "</bndbox></object>"
            for _ in range(chance.randint(1, 4))
        )
        head = f"<filename>{stem}.jpg</filename><size><width>64</width><height>48</height></size>"
        (folder / "Annotations" / f"{stem}.xml").write_text(f"<annotation>{head}{objects}</annotation>")
    for split, names in (("train", stems[::2]), ("val", stems[1::2])):
        (folder / "ImageSets" / "Main" / f"{split}.txt").write_text("\n".join(names))


def private_mb() -> float:
    """Measure the memory that this process shares with no other."""
    lines = Path("/proc/self/smaps").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1024


def worker_growth(splits: list[ImageSet]) -> float:
    """Measure how many MB a forked process, such as a loader worker, gains by reading every sample once."""
    receiver, sender = os.pipe()
    if (child := os.fork()) == 0:
        before = private_mb()
        for images in splits:
            for _ in images:
                pass
        os.write(sender, str(private_mb() - before).encode())
        os._exit(0)
    os.close(sender)
    os.waitpid(child, 0)
    return float(os.read(receiver, 64))


def measure(folder: Path) -> None:
    start = time.perf_counter()
    dataset, _ = load_for_training(DataSettings(data_path=folder), seed=0)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"seconds": seconds, "peak": peak, "worker": worker_growth(list(dataset.splits.values()))}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[17_000, 170_000])
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(args.measure)
        return
    print("| images | first start | cached start | peak memory | growth of a worker |\n|---|---|---|---|---|")
    for images in args.images:
        with tempfile.TemporaryDirectory() as scratch:
            write_data(Path(scratch, "data"), images)
            time.sleep(SETTLED_SECONDS)
            # A fresh process for each start, so that neither inherits the other's memory.
            command = [sys.executable, __file__, "--measure", f"{scratch}/data"]
            environment = {**os.environ, "XDG_CACHE_HOME": f"{scratch}/cache"}
            cold, cached = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(2))
        peak = max(cold["peak"], cached["peak"])
        times = f"{cold['seconds']:.1f} s | {cached['seconds']:.1f} s"
        print(f"| {images:,} | {times} | {peak:.0f} MB | {cached['worker']:.1f} MB |", flush=True)


if __name__ == "__main__":
    main()
