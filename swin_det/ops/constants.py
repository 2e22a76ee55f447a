"""Small tensors of values that the host knows, put on a device without making the host wait."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return the values, copied to the device once and kept for good.

    A CUDA graph cannot hold a copy from the host, so the values must not depend on an image's size.
    The run's first step, which is never captured, then makes all the copies.
    """
    with torch.inference_mode(False):  # its tensors could not serve a later training step
        return torch.tensor(values).to(device, non_blocking=True)


def filled(values: Sequence[int], device: torch.device) -> Tensor:
    """Return integers that may depend on an image's size. Each is written by a kernel."""
    return torch.stack([torch.full((), each, device=device) for each in values])
