"""Write train.txt and val.txt for a data set that has none."""

import sys

from faster_rcnn.cli import run_command

if __name__ == "__main__":
    sys.exit(run_command("split"))
