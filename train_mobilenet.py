"""Train the classic MobileNetV2 detector from ImageNet weights: python train_mobilenet.py --data-path VOCdevkit

Edit any part: the checkpoint records it. Flags beat what is written here, and `--help` lists them.
docs/how-it-works.md ends with a map of the way from here to the update of the weights.
"""

from pathlib import Path

from backbone import MobileNetV2
from data_utils.classes import edited_class_file
from faster_rcnn.cli import errors_as_messages, parse_flags
from faster_rcnn.settings import TrainSettings
from faster_rcnn.training.parts import Parts
from faster_rcnn.training.run import train
from network_files import AnchorsGenerator, FasterRCNN, RoIPooler
from train_utils import Recipe
from transforms import Compose, RandomHorizontalFlip


def create_model(num_classes: int) -> FasterRCNN:
    """Build the model. `num_classes` counts the background, and FasterRCNN takes all of torchvision's arguments."""
    backbone = MobileNetV2().features  # one feature map of 1280 channels, of stride 32
    anchors = AnchorsGenerator(sizes=((32, 64, 128, 256, 512),), aspect_ratios=(0.5, 1.0, 2.0))
    pooler = RoIPooler(featmap_names=["0"], output_size=7, sampling_ratio=2)
    return FasterRCNN(
        backbone, num_classes, min_size=800, max_size=1333, rpn_anchor_generator=anchors, box_roi_pool=pooler
    )


INIT = "imagenet"  # or "none", a file, or None for the weights that the model has

TRANSFORMS = Compose([RandomHorizontalFlip(0.5)])  # torchvision's v2 transforms work too

RECIPE = Recipe(
    epochs=25,
    batch_size=8,
    optimizer="sgd",
    lr=0.005,  # for this batch size; it follows another in proportion
    momentum=0.9,
    wd=5e-4,
    lr_steps=(8, 11, 14, 17, 20, 23),  # after these epochs, the learning rate is multiplied by lr_gamma
    lr_gamma=0.33,
    frozen_until=5,  # for five epochs, only the RPN and the RoI heads learn
    trainable_layers=3,  # then the backbone's last three stages too: features[4:]
    norm="live",  # the backbone's batch norm: "live", "frozen", or None for the model's own
    keep_epochs=5,  # the last five epochs keep a checkpoint each
)

if __name__ == "__main__":
    with errors_as_messages():
        classes = edited_class_file(Path(__file__).parent)  # pascal_voc_classes.json once edited, else the data's own
        train(parse_flags(TrainSettings), Parts(create_model, INIT, RECIPE, TRANSFORMS, classes=classes))
