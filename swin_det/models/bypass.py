"""When a fast path may read layers' weights in place of calling the layers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from swin_det.models.stock_code import has_stock_code, is_known_code, plain_swin_is_intact

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_DEVICES = ("cpu", "cuda", "meta")  # meta stands in for a GPU where memory is counted
_STAYS_CHANNELS_LAST = ContextVar("stays_channels_last", default=False)


def may_bypass(maps: Tensor, layers: Iterable[tuple[nn.Module, type[nn.Module]]]) -> bool:
    """Whether each layer is exactly of its given type, with unchanged code that nothing watches.

    Hooks, adapters, pruning, quantisation, compilers and tracers all rely on the call.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or has_global_hooks():
        return False
    if maps.device.type not in _DEVICES or not plain_swin_is_intact():
        return False
    return all(is_stock(layer, kind) for layer, kind in layers)


def has_global_hooks() -> bool:
    return any([getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS])


def is_wrapped(layer: nn.Module) -> bool:
    """Return whether the layer has a hook, or a `forward` in place of its class's."""
    return "forward" in layer.__dict__ or any([getattr(layer, hooks) for hooks in _HOOKS])


def is_stock(layer: nn.Module, kind: type[nn.Module]) -> bool:
    if type(layer) is not kind or is_wrapped(layer) or has_global_hooks():
        return False
    if not has_stock_code(layer):
        return False
    if isinstance(layer, nn.LayerNorm):
        return layer.bias is not None
    if isinstance(layer, nn.Linear):
        return type(layer.weight) in (nn.Parameter, Tensor)
    if isinstance(layer, nn.GELU):
        return layer.approximate == "none"
    return not (isinstance(layer, nn.Dropout) and layer.training and layer.p)


@contextmanager
def staying_channels_last(is_safe: bool) -> Iterator[None]:
    """Let feature maps pass from part to part channels-last, in this thread. That is safe
    only while no code of a user's sees them, as `.view()` fails on such a map."""
    token = _STAYS_CHANNELS_LAST.set(is_safe)
    try:
        yield
    finally:
        _STAYS_CHANNELS_LAST.reset(token)


def stays_channels_last() -> bool:
    return not torch.compiler.is_compiling() and _STAYS_CHANNELS_LAST.get()


def is_unwatched(model: nn.Module) -> bool:
    """Return whether all of a model's modules, methods and hooks are those of known libraries."""
    if has_global_hooks():
        return False
    for module in model.modules():
        hooks = [hook for kind in _HOOKS for hook in getattr(module, kind).values()]
        replaced = [value for value in vars(module).values() if callable(value)]
        if not all(map(is_known_code, (type(module), *hooks, *replaced))):
            return False
    return True
