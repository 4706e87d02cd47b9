"""Train ResNet50-FPN from the COCO detector on N GPUs: torchrun --nproc_per_node=N train_multi_GPU.py"""

import sys

from faster_rcnn.cli import run_command

if __name__ == "__main__":
    sys.exit(run_command("train", script="train_multi_GPU"))
