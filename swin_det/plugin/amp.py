"""Mixed precision in bf16, or in fp16 on a GPU that lacks it. Losses and boxes stay in fp32."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.utils import apply_to
from torch import nn

from mmdet.registry import OPTIM_WRAPPERS

# DINO and Deformable DETR also call their head's branches directly, on the encoder's output.
_PREDICTS = re.compile(r"(^|\.)(neck|\w*(cls|reg)_branches\.\d+)$")


@contextmanager
def fp32_predictions(model: nn.Module) -> Iterator[None]:
    """Widen what the neck and the heads return.

    mmdet computes boxes and losses in the dtype of these outputs, and rounds RoIs to that of the
    neck's. In bf16, coordinates past 512 px would fall on a 4 px grid.
    """
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if gives_predictions(name, module):
                hooks.enter_context(module.register_forward_hook(widen))
        yield


def gives_predictions(name: str, module: nn.Module) -> bool:
    return bool(_PREDICTS.search(name)) or type(module).__name__.endswith("Head")


def widen(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    """A forward hook that makes 16-bit outputs fp32."""
    return apply_to(outputs, _is_16_bit, torch.Tensor.float)


def _is_16_bit(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def mixed_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype of `--amp` on this device."""
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16


def autocast_in(dtype: torch.dtype | None, device: torch.device) -> AbstractContextManager[Any]:
    """With no dtype, leave the precision as the caller has set it."""
    return torch.autocast(device.type, dtype) if dtype else nullcontext()


class _ScaledWrapper(AmpOptimWrapper):
    """For fp16, whose gradients need a loss scale."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), fp32_predictions(model):
            yield


class _Bf16Wrapper(OptimWrapper):
    """bf16 has the range of fp32, so no loss scale is needed. mmengine's wrapper refuses a CPU."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        autocast = torch.autocast(next(model.parameters()).device.type, torch.bfloat16)
        with super().optim_context(model), autocast, fp32_predictions(model):
            yield


OUR_WRAPPERS = (_ScaledWrapper, _Bf16Wrapper)


def autocast_dtype(wrapper: OptimWrapper) -> torch.dtype | None:
    """Return the dtype that a wrapper has the layers compute in, or None for fp32."""
    if isinstance(wrapper, AmpOptimWrapper):
        dtype = wrapper.cast_dtype or torch.float16
        return dtype if dtype.itemsize == 2 else None
    return torch.bfloat16 if isinstance(wrapper, _Bf16Wrapper) else None


@OPTIM_WRAPPERS.register_module(name="MixedPrecisionOptimWrapper")
def build_wrapper(**options: Any) -> OptimWrapper:
    """Takes `AmpOptimWrapper`'s options. On a GPU, `dtype` or `loss_scale` asks for that class's
    behaviour; on a CPU they have no effect."""
    others = {key: value for key, value in options.items() if key not in ("dtype", "loss_scale")}
    if get_device() != "cuda":
        return _Bf16Wrapper(**others)
    if len(others) == len(options) and mixed_dtype(torch.device("cuda")) == torch.bfloat16:
        return _Bf16Wrapper(**options)
    return _ScaledWrapper(**options)
