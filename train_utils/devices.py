"""Which device to run on, and in which precision."""

import os
import re

import torch

from data_utils.errors import UserError


def parse_devices(text: str | None) -> list[torch.device]:
    """`--device` -> one device a process. Unset, it is CUDA where there is one."""
    if not text:
        return [torch.device("cuda" if torch.cuda.is_available() else "cpu")]
    devices = []
    for name in str(text).lower().replace(" ", "").split(","):
        if not re.fullmatch(r"cpu|cuda|(cuda:)?\d+", name):
            raise UserError(f"--device {text} is not understood. Use cpu, cuda, cuda:1, or a list of GPUs such as 0,1.")
        devices.append(available(torch.device(f"cuda:{name}" if name.isdecimal() else name)))
    return devices


def available(device: torch.device) -> torch.device:
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise UserError(f"There is no device {device}: PyTorch finds {count} CUDA GPUs here. Try --device cpu.")
    return device


def autocast(device: torch.device, amp: bool) -> torch.autocast:
    """Mixed precision, which only GPUs gain from."""
    return torch.autocast(device.type, torch.float16, enabled=amp and device.type == "cuda")


def default_workers(device: torch.device) -> int:
    """Loader processes. Beside a model that runs on the CPU, they would only take its cores away."""
    if device.type == "cpu":
        return 0
    return min(8, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
