"""`--device`: which devices there are, why a GPU cannot be used, and the defaults for each kind."""

import os
import re
import subprocess
from typing import NamedTuple

import torch

from data_utils.errors import UserError
from data_utils.log import warn_once
from network_files.fast.trial import first_line


class Card(NamedTuple):
    """An NVIDIA GPU, as its driver reports it."""

    name: str
    driver: int  # the major version
    capability: float  # 6.1 for a GTX 1080; 0 where the driver is too old to tell


def parse_devices(text: str | None) -> list[torch.device]:
    """Turn --device into one device per process. The default is CUDA if it can be used, and otherwise the CPU."""
    if not text:
        if fault := cuda_fault(0):
            warn_once(f"Running on the CPU. {fault}")
        return [torch.device("cuda" if torch.cuda.is_available() and not fault else "cpu")]
    devices = []
    for name in str(text).lower().replace(" ", "").split(","):
        if not re.fullmatch(r"cpu|mps|cuda|(cuda:)?\d+", name):
            raise UserError(f"--device {text} is not understood. Use cpu, cuda, cuda:1, mps, or a list of GPUs as 0,1.")
        devices.append(available(torch.device(f"cuda:{name}" if name.isdecimal() else name)))
    return devices


def available(device: torch.device) -> torch.device:
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UserError("There is no device mps: it needs a Mac with Apple silicon. Try --device cpu.")
    if device.type == "cuda" and (fault := cuda_fault(device.index or 0)):
        raise UserError(fault)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise UserError(f"There is no device {device}: PyTorch finds {count} CUDA GPUs here. Try --device cpu.")
    return device


def cuda_fault(index: int) -> str | None:
    """Explain why this PyTorch cannot use the machine's NVIDIA GPU, and the fix.

    Returns None if it can, or there is none.
    """
    if torch.cuda.is_available():
        if torch.version.hip or index >= torch.cuda.device_count() or _has_kernels(index):
            return None
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return None
    if not (cards := _cards()):
        return None
    card = cards[min(index, len(cards) - 1)]
    if not torch.version.cuda:
        cause = "it is a build for the CPU"
    elif torch.cuda.is_available():
        cause = f"it has no kernels for compute capability {card.capability}"
    else:
        cause = f"it is built for CUDA {torch.version.cuda}, which does not start with driver {card.driver}"
    return (
        f"PyTorch {torch.__version__} cannot use your {card.name}: {cause}. This installs one that can:\n"
        f"  pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{_build(card)}"
    )


def _has_kernels(index: int) -> bool:
    """Tell whether PyTorch runs on a GPU: machine code (sm_86) serves its generation, and PTX all later ones."""
    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    return any((10 * major if kind == "sm" else 0) <= int(code) <= 10 * major + minor for kind, code in built)


def _build(card: Card) -> str:
    """Choose the PyTorch build for a card.

    CUDA 13 needs driver 580 and Turing; CUDA 12 needs driver 525, and 12.8 for Blackwell.
    """
    if card.driver >= 580 and card.capability >= 7.5:
        return "cu130"
    return "cu118" if card.driver < 525 else "cu128" if card.capability >= 10 else "cu126"


def _cards() -> list[Card]:
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):  # old drivers lack the last
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        try:
            listing = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=10)
        except (OSError, subprocess.SubprocessError):
            continue
        rows = re.findall(r"^(.+?), (\d+)\.[\d.]+(?:, ([\d.]+))?", listing, re.MULTILINE)
        return [Card(name, int(driver), float(capability or 0)) for name, driver, capability in rows]
    return []


def can_compile(device: torch.device) -> bool:
    """Tell whether `torch.compile` works here. It needs Triton for a GPU, which Windows lacks, and a C++ compiler."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(2, device=device))
    except RuntimeError as error:
        warn_once(f"--compile is left out, which changes only the speed: {first_line(error)}")
        return False
    return True


def default_workers(device: torch.device) -> int:
    """Choose the number of loader processes. Beside a model that runs on the CPU, they would only take its cores."""
    if device.type == "cpu":
        return 0
    return min(8, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def default_batch_size(device: torch.device) -> int:
    """Choose the batch size for inference."""
    return 8 if device.type == "cuda" else 1
