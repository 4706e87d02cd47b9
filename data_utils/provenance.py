"""What a run keeps about its data, to know the same images again: when it resumes, is scored, or is built on."""

from dataclasses import dataclass

import numpy as np

from data_utils.discovery.listing import ListedImage
from data_utils.images.decoding import ImageFacts
from data_utils.reader import Dataset
from data_utils.splitting import SideBefore

SIDES = ("train", "val")


@dataclass(frozen=True)
class DataRecord:
    """Identifies a run's data. Its fields are keys of a checkpoint."""

    split: dict[str, list[str]] | None  # the names on each side, if the run made its own split
    fingerprints: list[str]  # a hash of each side as a whole
    image_hashes: dict[str, str] | None = None  # each side's `ImageSet.hashes` in hex; version 0.1.0 wrote none

    @staticmethod
    def of(data: Dataset, split: dict[str, list[str]] | None) -> "DataRecord":
        hashes = {side: data.splits[side].hashes().astype("<u8").tobytes().hex() for side in SIDES}
        return DataRecord(split, [data.splits[side].fingerprint() for side in SIDES], hashes)

    def hashes(self, side: str) -> np.ndarray:
        """Return the [N, 2] hashes of each image's file and labels, which are empty if they were not recorded."""
        return np.frombuffer(bytes.fromhex((self.image_hashes or {}).get(side, "")), "<u8").reshape(-1, 2)

    def sides(self) -> SideBefore:
        """Return a function that tells the side that an image had, by its content or else by its name."""
        by_hash = {file: side for side in reversed(SIDES) for file in self.hashes(side)[:, 0].tolist()}
        by_name = {name: side for side, names in (self.split or {}).items() for name in names}

        def side_of(sample: ListedImage, image: ImageFacts) -> str | None:
            return by_hash.get(image.file_hash) or by_name.get(sample.name)

        return side_of
