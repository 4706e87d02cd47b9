"""Write train.txt and val.txt for a data set that has none: python split_data.py --data-path DATA --val-rate 0.2"""

from data_utils.reader import Reader
from faster_rcnn.cli import errors_as_messages, parse_flags
from faster_rcnn.commands.split import Settings, free_list_paths, split_images, write_lists


def main() -> None:
    settings = parse_flags(Settings)

    # 1. The images and their labels, in any format.
    reader = Reader(settings)

    # 2. Where the lists go, such as ImageSets/Main/. Lists that exist are never overwritten.
    paths = free_list_paths(reader, settings)

    # 3. A random split, as {"train": images, "val": images}. Copies and frames of one scene stay on one side.
    sides = split_images(reader, settings.val_rate, settings.seed)

    # 4. A line for each image.
    write_lists(reader, sides, paths)


if __name__ == "__main__":
    with errors_as_messages():
        main()
