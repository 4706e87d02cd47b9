"""Score a detector, and write record_mAP.txt and a report: python validation.py --weights-path save_weights/RUN

`--help` lists the flags. Under torchrun, the processes share the images.
"""

from pathlib import Path

from faster_rcnn.cli import errors_as_messages, parse_flags
from faster_rcnn.settings import ValidateSettings
from faster_rcnn.validating import validation_job


def main() -> None:
    with validation_job(parse_flags(ValidateSettings)) as job:
        # 1. The model. If a training script beside this file built it, that script's create_model builds it again.
        model = job.load_model(scripts=Path(__file__).parent)

        # 2. The images and their ground-truth boxes: by default, the validation split of the model's own run.
        split = job.load_data(model)

        # 3. Each image's detections, as arrays of `boxes`, `scores` and `labels`.
        results = job.detect(model, split)

        # 4. COCO's AP and Pascal VOC's mAP, from train_utils/metrics/, and the report.
        if job.group.is_first:
            scores = results.score()
            job.write(scores, results, model)


if __name__ == "__main__":
    with errors_as_messages():
        main()
