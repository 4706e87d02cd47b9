"""A frozen ViT's features, computed once per image and kept in the user's cache folder.

A file's name stands for the image's content, the ViT's layers, code and weights, and the input size, so runs share
what they can. A file is whole or absent, and may be deleted at any time: what is missing is computed again.
"""

import hashlib
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from platformdirs import user_cache_path
from torch import Tensor, nn
from torchvision.transforms.functional import pil_to_tensor

from data_utils.image_set import ImageSet
from data_utils.io.atomic import atomic_write
from network_files import GeneralizedRCNNTransform
from network_files.cached_features import CachedFeatures, unpadding
from network_files.fast.edits import checksum
from network_files.fast.guard import is_ours, plain_class

VERSION = 2  # raise it when the decoding of an image changes
MAX_BYTES = 20 * 10**9
MIN_FREE_BYTES = 5 * 10**9  # are left on the disk, for checkpoints and everything else
HEADER_BYTES = 128  # of a .npy file


class FeatureCache:
    """Caches a `VisionTransformer`'s features on the CPU, at the size that `transform` gives an image in evaluation."""

    def __init__(self, vit: Any, transform: GeneralizedRCNNTransform) -> None:
        self.vit, self.folder = vit, user_cache_path("faster-rcnn") / "features"
        sizes = transform.min_size[-1], transform.max_size
        settings = (*sizes, transform.image_mean, transform.image_std, transform.size_divisible, transform.fixed_size)
        self.transform = GeneralizedRCNNTransform(*settings)  # a copy: training changes the model's from step to step
        layers = (self.transform, *vit.modules())
        digest = hashlib.sha256(repr((VERSION, vit.outputs, settings, [*map(_description, layers)])).encode())
        for tensor in vit.state_dict().values():
            digest.update(tensor.contiguous().numpy())
        self._key = digest.hexdigest()[:16]
        self.reserved: set[str] = set()  # the files that there is room for

    def name(self, images: ImageSet, index: int) -> str:
        return f"{self._key}-{self.vit.stride}-{images.file_hash(index):016x}.npy"

    def missing(self, images: ImageSet, indices: Sequence[int]) -> list[int]:
        return [index for index in indices if not (self.folder / self.name(images, index)).exists()]

    def get(self, images: ImageSet, index: int, picture: Image.Image) -> CachedFeatures:
        name = self.name(images, index)
        try:
            features = torch.from_numpy(np.load(self.folder / name))
        except (OSError, ValueError, EOFError):
            features = self.compute(picture)
            if name in self.reserved:
                with suppress(OSError):  # the cache only saves time
                    self.folder.mkdir(parents=True, exist_ok=True)
                    with atomic_write(self.folder / name) as file:
                        np.save(file, features.numpy())
        return CachedFeatures(features, torch.eye(3)).through(unpadding(*self._sizes(*picture.size)))

    @torch.no_grad()
    def compute(self, picture: Image.Image) -> Tensor:
        """Compute a picture's [h, w, C] features, as float16."""
        return self.vit(self.transform([pil_to_tensor(picture)])[0].tensors)[0].permute(1, 2, 0).half().contiguous()

    def reserve(self, *wanted: tuple[ImageSet, Sequence[int]]) -> bool:
        """Make room for these images, the first ones first, by deleting the files unused for longest. Do all fit?"""
        sizes = {
            self.name(images, index): self._bytes(*size)
            for images, indices in wanted
            for index, size in zip(indices, images.sizes[list(indices)].tolist(), strict=True)
        }
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            held = _files(self.folder)
            room = min(
                MAX_BYTES, sum(size for _, size, _ in held) + shutil.disk_usage(self.folder).free - MIN_FREE_BYTES
            )
            fitting = {
                name: size
                for (name, size), total in zip(sizes.items(), np.cumsum([*sizes.values()]), strict=True)
                if total <= room
            }
            room -= sum(fitting.values())
            for _, size, name in held:
                with suppress(FileNotFoundError):  # another run is doing the same
                    if name in fitting:
                        os.utime(self.folder / name)
                    elif (room := room - size) < 0:
                        (self.folder / name).unlink()
            self.reserved = set(fitting)
        return len(self.reserved) == len(sizes)

    def _sizes(self, width: int, height: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return an image's height and width at the model's input, without and with padding."""
        size = self.transform.size_after_resize((height, width), self.transform.min_size[0])
        return size, self.transform.size_after_padding(size)

    def _bytes(self, width: int, height: int) -> int:
        rows, columns = self.vit.grid(self._sizes(width, height)[1])
        return HEADER_BYTES + 2 * rows * columns * self.vit.out_channels


def _description(layer: nn.Module) -> tuple[object, ...]:
    """Describe what a layer computes, weights aside: its class, its arguments and, for one of ours, its source text."""
    kind = plain_class(layer)
    methods = filter(callable, vars(kind).values()) if is_ours(kind) else ()
    return kind.__name__, layer.extra_repr(), [checksum(method) for method in methods]


def _files(folder: Path) -> list[tuple[float, int, str]]:
    """Time of last use, size and name, newest first. What a killed run left half-written is among them."""
    files = []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            files.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
    return sorted(files, reverse=True)
