"""A deployed detector, through the command and through Detector: cold starts, folders, videos and memory."""

import argparse
import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import av

from data_utils.images.decoding import find_images, load_image
from faster_rcnn import Detector
from faster_rcnn.cli import main as command


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        work()
    return time.perf_counter() - began


def fresh(*words: object, status: int = 0) -> tuple[float, float]:
    """Measure the seconds and peak GB of a new Python process."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, ended, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ended) != status:
        sys.exit(f"This failed: {process.args!r}")
    return time.perf_counter() - began, usage.ru_maxrss / 1e6


def write_inputs(photos: list[Path], count: int, scratch: Path) -> None:
    (scratch / "folder").mkdir()
    with av.open(scratch / "clip.mp4", "w") as container:
        stream = container.add_stream("h264", 25, {"preset": "veryfast"})
        stream.width, stream.height = load_image(photos[0]).size
        for number, photo in enumerate(islice(cycle(photos), count)):
            (scratch / f"folder/{number}{photo.suffix}").symlink_to(photo.resolve())
            container.mux(stream.encode(av.VideoFrame.from_image(load_image(photo))))
        container.mux(stream.encode())
    enlarge = "import sys, PIL.Image as I; I.open(sys.argv[1]).resize((11547, 8660)).save(sys.argv[2])"
    fresh("-c", enlarge, photos[0], scratch / "large.jpg")


def cold_starts(weights: Path, photo: Path, scratch: Path) -> None:
    predict = ("-m", "faster_rcnn", "predict", "--output-dir", scratch / "one", "--weights-path")
    program = "import sys, faster_rcnn; faster_rcnn.Detector.load(sys.argv[1]).predict(sys.argv[2])"
    print(f"  {'no weights':28}{fresh(*predict, 'missing.pth', photo, status=1)[0]:6.2f} s")
    for interface, words in {"command": predict, "Detector": ("-c", program)}.items():
        median = statistics.median(fresh(*words, weights, photo)[0] for _ in range(3))
        print(f"  {f'one photo, {interface}':28}{median:6.2f} s")
        time_taken, peak = fresh(*words, weights, scratch / "large.jpg")
        print(f"  {f'100 megapixels, {interface}':28}{time_taken:6.2f} s, peak {peak:.2f} GB")


def throughput(weights: Path, photos: list[Path], count: int, scratch: Path) -> None:
    detector, pictures = Detector.load(weights), [load_image(photo) for photo in photos[: min(count, 100)]]
    own = min(seconds(lambda: [detector.engine([one]) for one in pictures]) for _ in range(3)) / len(pictures) * count
    loading = seconds(partial(Detector.load, weights))
    print(f"  {'the model alone':28}{1e3 * own / count:6.1f} ms per image")
    for name in ("folder", "clip.mp4"):
        words = ["predict", scratch / name, "--weights-path", weights, "--output-dir", scratch / "many"]
        by_command = seconds(partial(command, list(map(str, words)))) - loading
        by_stream = seconds(partial(sum, map(len, detector.stream(scratch / name))))
        print(f"  {name:28}{by_command / own:6.2f}x by the command, {by_stream / own:.2f}x by Detector.stream")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, nargs="+", help="checkpoints and ONNX files")
    parser.add_argument("--photos", type=Path, required=True, help="a folder of photos of one size")
    parser.add_argument("--count", type=int, default=1000, help="images in the folder, and frames in the video")
    parser.add_argument("--cold", action=argparse.BooleanOptionalAction, default=True, help="time new processes too")
    arguments = parser.parse_args()
    photos = find_images(arguments.photos)
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(photos, arguments.count, scratch := Path(folder))
        for weights in arguments.weights if arguments.cold else ():  # first: a new process has its parent's peak
            print(weights)
            cold_starts(weights, photos[0], scratch)
        for weights in arguments.weights:
            print(weights)
            throughput(weights, photos, arguments.count, scratch)


if __name__ == "__main__":
    main()
