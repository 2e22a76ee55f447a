"""torch's convolutions and linear layers, computed faster on a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from swin_det.models.bypass import may_bypass, stays_channels_last
from swin_det.ops import lean_linear, winograd

_KEEPS_SIZE = dict(kernel_size=(3, 3), stride=(1, 1), padding=(1, 1), dilation=(1, 1), groups=1)
_MIN_MULTIPLY_ADDS = 2**24


def is_plain_fp32(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and may_bypass(tensor, [])


def in_layout_of(given: Tensor, result: Tensor) -> Tensor:
    """Return a channels-last result as torch's own layers would: contiguous if their input is."""
    return result.contiguous() if given.is_contiguous() and not stays_channels_last() else result


class AcceleratedConv2d(nn.Conv2d):
    @staticmethod
    def suits(module: nn.Module) -> bool:
        """Return whether it is a plain 3x3 convolution that keeps the size."""
        if type(module) is not nn.Conv2d or module.padding_mode != "zeros":
            return False
        return all(getattr(module, key) == value for key, value in _KEEPS_SIZE.items())

    def takes_winograd(self, maps: Tensor) -> bool:
        is_fp32 = is_plain_fp32(maps) and not torch.is_autocast_enabled("cpu")
        fits = maps.ndim == 4 and maps.shape[1] == self.in_channels  # else torch names the fault
        return is_fp32 and fits and winograd.pays_off(maps, self.out_channels)

    def forward(self, input: Tensor) -> Tensor:  # torch's name for the argument
        if self.takes_winograd(input):
            return in_layout_of(input, winograd.conv2d(input, self.weight, self.bias))
        return super().forward(input)


def faster_linear_layers(inputs: Tensor) -> AbstractContextManager[Any]:
    """Within it, large linear layers take the faster library. They stay `nn.Linear`, as tools such
    as `quantize_dynamic` know a layer by its exact class."""
    is_worth_it = is_plain_fp32(inputs) and not torch.is_autocast_enabled("cpu")
    return _FasterLinear() if is_worth_it else nullcontext()


class _FasterLinear(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear and len(args) == 3 and _is_large_and_plain(*args):
            rows, weight, bias = args
            product = lean_linear.linear(rows.reshape(-1, rows.shape[-1]), weight, bias)
            return product if rows.ndim == 2 else product.view(*rows.shape[:-1], -1)
        return function(*args, **(kwargs or {}))


def _is_large_and_plain(rows: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not all(
        type(each) in (Tensor, nn.Parameter) and is_plain_fp32(each) for each in (rows, weight)
    ):
        return False
    fits = weight.ndim == 2 and rows.ndim > 1 and rows.shape[-1] == weight.shape[1]
    return fits and rows.numel() * len(weight) >= _MIN_MULTIPLY_ADDS
