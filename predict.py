"""Find objects in images, folders and videos: python predict.py photo.jpg

`--help` lists the flags. In a program of your own, `Detector.load(path).predict(image)` is all that you need.
docs/how-it-works.md ends with a map of the way from here to a box.
"""

import sys
from pathlib import Path

from faster_rcnn import Detector
from faster_rcnn.cli import errors_as_messages, parse_flags
from faster_rcnn.commands.predict import Settings, saving_results
from faster_rcnn.inference.sources import read_frames


def main() -> int:
    # 1. The flags, and the files that they name.
    settings = parse_flags(Settings)
    inputs = settings.inputs()

    # 2. The model. If a training script beside this file built it, that script's create_model builds it again.
    detector = Detector.load(settings.weights(), scripts=Path(__file__).parent, **settings.detector_options())
    request = detector.request(score_threshold=settings.thresholds(), tile=settings.tile, only=settings.only)

    with saving_results(settings, inputs, detector) as output:
        # 3. Each image, or frame of a video, goes through FasterRCNNBase.forward.
        frames = read_frames(inputs, settings.every, output.fail)
        for frame, prediction in detector.on_frames(frames, request):
            # A prediction has `boxes` as x1, y1, x2, y2 in pixels, `scores`, `labels` and `names`. Use them here.

            # 4. Its boxes are drawn on the picture, and it gets a line in detections.jsonl.
            output.add(frame, prediction)
    return 1 if output.failures else 0


if __name__ == "__main__":
    with errors_as_messages():
        sys.exit(main())
