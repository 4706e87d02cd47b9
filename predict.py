"""Find objects in images, folders and videos: python predict.py photo.jpg"""

import sys

from faster_rcnn.cli import run_command

if __name__ == "__main__":
    sys.exit(run_command("predict"))
