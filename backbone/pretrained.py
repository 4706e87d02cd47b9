"""Where pretrained weights come from: a file that the user placed, or else a download."""

import errno
import re
import socket
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import OfflineModeIsEnabled
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from backbone.mobilenet_v2 import STAGES
from backbone.weights import read_weights

MOBILENET_V2 = "timm/mobilenetv2_100.ra_in1k"
MOBILENET_V3 = "timm/mobilenetv3_large_100.ra_in1k"
RESNET50 = "timm/resnet50.tv_in1k"
DINOV2 = "timm/vit_small_patch14_dinov2.lvd142m"
HUB_FILE = "model.safetensors"


class Offline(OSError):
    """This machine cannot connect to the hub at all, which no retry has changed."""


class DamagedDownload(Exception):
    """A file in a download cache cannot be read."""

    def __str__(self) -> str:
        return f"{self.args[0]} is cut off or damaged. Delete it, and it is downloaded again."


def placed_file(name: str) -> Path | None:
    """Find `backbone/<name>` under the working directory, or beside this package's code."""
    return next(
        (path for folder in (Path("backbone"), Path(__file__).parent) if (path := folder / name).is_file()), None
    )


def hub_file(repository: str) -> str:
    """Return the path of a Hugging Face model's weights. Once they are downloaded, no network is needed."""
    path = try_to_load_from_cache(repository, HUB_FILE)
    if not isinstance(path, str):
        try:
            path = hf_hub_download(repository, HUB_FILE)
        except Exception as error:  # each release of the hub's client has another HTTP library, with errors of its own
            causes = list(_causes(error))
            kind = Offline if any(map(_means_offline, causes)) else OSError
            raise kind(str(causes[-1]).strip() or type(causes[-1]).__name__) from error
    try:
        with safe_open(path, "pt"):
            return path
    except SafetensorError as error:
        raise DamagedDownload(Path(path).resolve()) from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _means_offline(error: BaseException) -> bool:
    """Tell whether no connection was made. A server that answers badly or slowly may be well again in a minute."""
    if isinstance(error, OfflineModeIsEnabled | socket.gaierror | ConnectionRefusedError):
        return True
    is_unreachable = getattr(error, "errno", None) in (errno.ENETUNREACH, errno.EHOSTUNREACH)
    return is_unreachable or type(error).__name__ == "ConnectTimeout"  # a firewall; so named in every HTTP library


def from_hub(repository: str) -> dict[str, Tensor]:
    """Load a network's weights from Hugging Face, under the key names of our backbones."""
    our_key = {MOBILENET_V2: _mobilenet_v2_key, MOBILENET_V3: _mobilenet_v3_key}.get(repository, str)
    return {our_key(key): value for key, value in load_file(hub_file(repository)).items()}


def from_url(url: str) -> dict[str, Tensor]:
    """Load one of torchvision's published files, through torch's own cache and checked against the hash in its name."""
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(path), hash_prefix=path.stem.rpartition("-")[2])
        except RuntimeError as error:
            raise OSError(f"the download is damaged: {error}") from error
    try:
        return read_weights(path)
    except ValueError as error:
        raise DamagedDownload(path) from error


def _mobilenet_v2_key(key: str) -> str:
    """Translate timm's name for a MobileNetV2 tensor into ours, which is torchvision's."""
    layer, _, tensor = key.rpartition(".")
    if not (match := re.fullmatch(r"blocks\.(\d+)\.(\d+)\.(\w+)", layer)):
        ends = {
            "conv_stem": "features.0.0",
            "bn1": "features.0.1",
            "conv_head": "features.18.0",
            "bn2": "features.18.1",
        }
        return f"{ends.get(layer, layer)}.{tensor}"
    stage, block, part = int(match[1]), int(match[2]), match[3]
    first_block = list(accumulate((blocks for _, _, blocks, _ in STAGES), initial=1))[stage]
    if stage == 0:  # its block does not widen
        parts = {"conv_dw": "0.0", "bn1": "0.1", "conv_pw": "1", "bn2": "2"}
    else:
        parts = {"conv_pw": "0.0", "bn1": "0.1", "conv_dw": "1.0", "bn2": "1.1", "conv_pwl": "2", "bn3": "3"}
    return f"features.{first_block + block}.conv.{parts[part]}.{tensor}"


def _mobilenet_v3_key(key: str) -> str:
    """Translate timm's name for a MobileNetV3 tensor.

    Its first stage is our first block, and its last our last conv.
    """
    layer, _, tensor = key.rpartition(".")
    if not (match := re.fullmatch(r"blocks\.([0-5])\.(\d+)\.(.+)", layer)):
        ends = {"conv_stem": "0.0", "bn1": "0.1", "blocks.6.0.conv": "16.0", "blocks.6.0.bn1": "16.1"}
        return f"features.{ends[layer]}.{tensor}" if layer in ends else key
    stage, block, part = int(match[1]), int(match[2]), match[3]
    last = 3 if stage in (2, 4, 5) else 2  # after the squeeze-and-excitation, where there is one
    parts = {
        "conv_pw": "0.0",
        "bn1": "0.1",
        "conv_dw": "1.0",
        "bn2": "1.1",
        "conv_pwl": f"{last}.0",
        "bn3": f"{last}.1",
    }
    parts |= {"se.conv_reduce": "2.fc1", "se.conv_expand": "2.fc2"}
    if stage == 0:  # its block does not widen
        parts |= {"conv_dw": "0.0", "conv_pw": "1.0"}
    return f"features.{(1, 2, 4, 7, 11, 13)[stage] + block}.block.{parts[part]}.{tensor}"
