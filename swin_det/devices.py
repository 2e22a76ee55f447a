"""Choose a torch device, and name its processor."""

import platform
import re
from contextlib import suppress
from pathlib import Path

import torch

from swin_det.errors import InputError


def choose_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).cpu()
    except Exception as error:  # each back end has its own type
        raise InputError(f"There is no device {str(name)!r}. See `swin-det doctor`.") from error
    return torch.device(name)


def describe_processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError):  # on Linux, those two give only the architecture
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return f"{name} (threads: {torch.get_num_threads()})"
