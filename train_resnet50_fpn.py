"""Train ResNet50-FPN from the COCO detector: python train_resnet50_fpn.py --data-path VOCdevkit

Edit any part: the checkpoint records it. Flags beat what is written here, and `--help` lists them.
docs/how-it-works.md ends with a map of the way from here to the update of the weights.
"""

from pathlib import Path

from backbone import resnet50_fpn_backbone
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
    backbone = resnet50_fpn_backbone()  # five feature maps, of stride 4 to 64
    anchors = AnchorsGenerator(sizes=((32,), (64,), (128,), (256,), (512,)), aspect_ratios=(0.5, 1.0, 2.0))
    pooler = RoIPooler(featmap_names=["0", "1", "2", "3"], output_size=7, sampling_ratio=2)
    return FasterRCNN(
        backbone, num_classes, min_size=800, max_size=1333, rpn_anchor_generator=anchors, box_roi_pool=pooler
    )


INIT = "coco"  # torchvision's COCO detector, with a new predictor; or "imagenet", a file, or None for the model's own

TRANSFORMS = Compose([RandomHorizontalFlip(0.5)])  # torchvision's v2 transforms work too

RECIPE = Recipe(
    epochs=15,
    batch_size=8,
    optimizer="sgd",
    lr=0.01,  # for this batch size; it follows another in proportion
    momentum=0.9,
    wd=1e-4,
    lr_steps=(3, 6, 9, 12),  # after these epochs, the learning rate is multiplied by lr_gamma
    lr_gamma=0.33,
    trainable_layers=3,  # layer2 to layer4
    norm="auto",  # the backbone's batch norm: "live" from 8 images per process, else "frozen"; None for the model's own
    keep_epochs=None,  # every epoch keeps a checkpoint
)

if __name__ == "__main__":
    with errors_as_messages():
        classes = edited_class_file(Path(__file__).parent)  # pascal_voc_classes.json once edited, else the data's own
        train(parse_flags(TrainSettings), Parts(create_model, INIT, RECIPE, TRANSFORMS, classes=classes))
