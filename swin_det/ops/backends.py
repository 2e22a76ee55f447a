"""The choice among the window attention back ends.

Each is a module with `window_attention`, and `unsupported_reason`.
"""

from types import ModuleType

import torch
from torch import Tensor

from swin_det.errors import InputError
from swin_det.ops import kernels, reference, sdpa, triton_attention
from swin_det.ops.windows import Pair

_BACKENDS = {"reference": reference, "sdpa": sdpa, "triton": triton_attention}
NAMES = ("auto", *_BACKENDS)
_MAX_FUSED_VALUES = 2**24  # in one image's map, in inference


def choose(name: str, maps: Tensor, window: Pair, head_width: int, dropout: float) -> ModuleType:
    """Return the back end for a block that is not fused.

    "auto" is then `sdpa` even where Triton runs, as the host's work around a lone kernel outweighs
    what that saves.
    """
    backend = _BACKENDS["sdpa" if name == "auto" else name]
    reason = backend.unsupported_reason(maps, window, head_width, dropout)
    if reason is None:
        return backend
    if name != "auto":
        raise InputError(f"attention={name!r} cannot run: {reason}. Use attention='auto'.")
    # Logging would break a compiler's graph, and an export has no other choice.
    if not (torch.compiler.is_compiling() or torch.onnx.is_in_onnx_export()):
        kernels.warn_once(f"attention='auto' cannot use sdpa: {reason}.")
    return reference


def asks_for_fusing(name: str, maps: Tensor) -> bool:
    """Return whether this choice of back end means the fused forms, for maps [B, H, W, C]."""
    if name != "auto":
        return name == "triton"
    if maps.is_cpu:
        return False
    # `sdpa` takes a huge image a chunk at a time, in a fraction of the memory.
    return torch.is_grad_enabled() or maps.shape[1:].numel() <= _MAX_FUSED_VALUES


def fuses(name: str, maps: Tensor, window: Pair, head_width: int, dropout: float) -> bool:
    """Return whether a block of stock layers runs fused. If "auto" has to do without, say so."""
    if not asks_for_fusing(name, maps):
        return False
    reason = triton_attention.unsupported_reason(maps, window, head_width, dropout)
    if reason and name == "auto" and maps.is_cuda:
        kernels.warn_once(f"The backbone uses sdpa, which is slower than its fused form: {reason}.")
    return reason is None
