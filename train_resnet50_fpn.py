"""Train ResNet50-FPN from the COCO detector, for 15 epochs."""

import sys

from faster_rcnn.cli import run_command

if __name__ == "__main__":
    sys.exit(run_command("train", script="train_resnet50_fpn"))
