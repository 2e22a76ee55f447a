"""Triton kernels, and the choice between each one and its twin in plain torch.

The modules here import Triton, so each is imported when it first runs. No kernel makes the host
wait, and the shapes of its results follow from those of its arguments. Arguments that change with
the image size are never specialised, or a new size would compile anew.
"""

import logging
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

_Twin = TypeVar("_Twin", bound=Callable[..., Any])
_OLDEST_GPU = (8, 0)  # the compute capability from which Triton is supported


def with_kernel(twin: _Twin) -> _Twin:
    """Let a Triton kernel stand in for a plain function, on the devices where Triton runs.

    The kernel's launcher has the same name and signature, in this package's module of the same
    name. The first argument is a tensor, whose device decides. The twin stays at `__wrapped__`.
    """

    @wraps(twin)
    def dispatch(first: Tensor, *others: Any) -> Any:
        if not run_on(first.device):
            return twin(first, *others)
        with torch.cuda.device_of(first):
            return launcher_of(twin)(first, *others)

    return cast(_Twin, dispatch)


@cache
def launcher_of(twin: Callable[..., Any]) -> Callable[..., Any]:
    module = import_module(f"{__name__}.{twin.__module__.rpartition('.')[2]}")
    return getattr(module, twin.__name__)


def run_on(device: torch.device) -> bool:
    return unavailable_reason(device) is None


@cache
def unavailable_reason(device: torch.device) -> str | None:
    """Return why the kernels cannot run on this device, or None if they can."""
    if device.type != "cuda":
        return f"Triton needs a CUDA device, not {device.type}"
    if find_spec("triton") is None:
        return "Triton is not installed"
    if torch.version.hip:
        return "the kernels are written for NVIDIA's GPUs"
    if torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        return "Triton needs a GPU of compute capability 8.0 or later"
    try:
        import_module(f"{__name__}.probe").launch(device)
    except Exception as error:  # a missing compiler, header or library each has its own type
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return f"Triton, which needs a C compiler and Python's headers, fails here ({cause})"
    return None


@cache
def warn_once(message: str) -> None:
    logging.getLogger("swin_det").warning(message)


def power_of_two(length: int) -> int:
    """Return the smallest one that holds this length. A kernel's tiles must have such sides."""
    return 1 << (length - 1).bit_length()
