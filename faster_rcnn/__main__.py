import sys

from faster_rcnn.cli import main

if __name__ == "__main__":
    sys.exit(main())
