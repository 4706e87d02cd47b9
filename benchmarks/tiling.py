"""What `--tile` gains on a mosaic of a split's images, which must all have one size.

python benchmarks/tiling.py WEIGHTS --data-path BCCD --tile 480
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))

from data_utils.dataset import load_dataset
from data_utils.images.decoding import load_image
from data_utils.records import Detections
from data_utils.settings import DataSettings
from faster_rcnn import Detector
from train_utils.metrics import detection_cap, score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", type=Path)
    parser.add_argument("--data-path", type=Path, required=True)
    parser.add_argument("--split", default="test")
    parser.add_argument("--side", type=int, default=6, help="images along each side of the mosaic")
    parser.add_argument("--tile", type=int, default=480)
    arguments = parser.parse_args()

    classes = Detector.load(arguments.weights).classes
    data = load_dataset(DataSettings(data_path=arguments.data_path), [arguments.split], classes)
    parts = list(data.splits[arguments.split][: arguments.side**2])
    width, height = parts[0].width, parts[0].height
    mosaic = Image.new("RGB", (width * arguments.side, height * arguments.side))
    for index, part in enumerate(parts):
        corner = (index % arguments.side * width, index // arguments.side * height)
        mosaic.paste(load_image(part.path), corner)
        parts[index] = replace(part, boxes=part.boxes + corner * 2)
    columns = ("boxes", "labels", "areas", "difficult", "crowd")
    joined: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in columns}
    truth = [replace(parts[0], width=mosaic.width, height=mosaic.height, **joined)]

    cap = detection_cap(truth, None)
    detector = Detector.load(arguments.weights, max_detections=cap)
    print(f"{mosaic.width} x {mosaic.height} pixels, {len(truth[0].labels)} objects")
    for name, tile in (("resized", None), (f"--tile {arguments.tile}", arguments.tile)):
        found = detector.predict(mosaic, score_threshold=0.05, tile=tile)
        coco = score(truth, classes, [Detections(found.boxes, found.scores, found.labels)], cap).coco
        print(f"{name:12} AP {coco['AP']:.3f}  AP50 {coco['AP50']:.3f}")


if __name__ == "__main__":
    main()
