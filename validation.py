"""Score a detector, and write record_mAP.txt and a report."""

import sys

from faster_rcnn.cli import run_command

if __name__ == "__main__":
    sys.exit(run_command("validate"))
