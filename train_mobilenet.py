"""Train the classic MobileNetV2 detector from ImageNet weights: 5 epochs with a frozen backbone, then 20."""

import sys

from faster_rcnn.cli import run_command

if __name__ == "__main__":
    sys.exit(run_command("train", script="train_mobilenet"))
