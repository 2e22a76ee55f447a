"""The choice among the window attention back ends."""

from collections.abc import Callable

from torch import Tensor

from swin_det.errors import InputError
from swin_det.ops import reference, sdpa
from swin_det.ops.windows import Pair

WindowAttentionFn = Callable[[Tensor, Tensor | None, Tensor, Pair, Pair, float, float], Tensor]

_BACKENDS: dict[str, WindowAttentionFn] = {
    "auto": sdpa.window_attention,
    "reference": reference.window_attention,
    "sdpa": sdpa.window_attention,
}


def backend_named(name: str) -> WindowAttentionFn:
    if name not in _BACKENDS:
        raise InputError(f"attention={name!r} is not available; use one of {', '.join(_BACKENDS)}.")
    return _BACKENDS[name]
