"""Matrix products through the library that is faster on this processor: MKL, or oneDNN."""

import platform
from functools import cache
from math import inf
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

# oneDNN builds and keeps a kernel for each shape, which a small product does not repay.
_MIN_MULTIPLY_ADDS = 2**24
_NARROW = 192


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """[T, in] by [out, in] to [T, out], all of one dtype. Autograd must be off."""
    if _suits_onednn(rows, len(weight)):
        return _onednn_linear(rows, weight, bias, gelu)
    product = F.linear(rows, weight, bias)
    return torch.ops.aten.gelu_(product) if gelu else product


def weight_gradient(grad: Tensor, rows: Tensor) -> Tensor:
    """[T, out] and [T, in] to [out, in]."""
    # oneDNN needs a transposed copy here, which pays only where it is far faster. In bf16, torch's
    # own product is oneDNN's already.
    if not (rows.dtype == torch.float32 and _suits_onednn(rows, grad.shape[1]) and is_mkl_slow()):
        return grad.t() @ rows
    # The first operand is copied, so let it be the narrower.
    if grad.shape[1] <= rows.shape[1]:
        return linear(grad.t(), rows.t())
    return linear(rows.t(), grad.t()).t()


def grouped_linear(rows: Tensor, weights: Tensor) -> Tensor:
    """[T, N, in] by [N, out, in] to [T, N, out], of which either of T and N may lie outermost."""
    if not (_suits_onednn(rows[:, 0], weights.shape[1]) and is_mkl_slow()):
        return (rows.transpose(0, 1) @ weights.mT).transpose(0, 1)
    # To oneDNN, these are the groups of a 1x1 convolution over a channels-last line of pixels.
    line = rows.flatten(1)[None, None].permute(0, 3, 1, 2)
    products = F.conv2d(line, weights.flatten(0, 1)[..., None, None], groups=len(weights))
    return products.permute(0, 2, 3, 1).reshape(len(rows), *weights.shape[:2])


def add_weight_gradients(sums: Tensor, grads: Tensor, rows: Tensor) -> None:
    """Add to [N, out, in] the products of [N, T, out] and [N, T, in]."""
    if not (_suits_onednn(rows[0], grads.shape[2]) and is_mkl_slow()):
        sums.baddbmm_(grads.mT, rows)
        return
    for total, pair in zip(sums, zip(grads, rows, strict=True), strict=True):
        total += weight_gradient(*pair)


def _onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    # It reads strided operands wrongly or very slowly, apart from a transposed weight.
    weight = weight if weight.t().is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    activation, variant = ("gelu", "none") if gelu else ("none", "")
    operator = torch.ops.mkldnn._linear_pointwise
    return operator(rows.contiguous(), weight, bias, activation, [], variant)


def _suits_onednn(rows: Tensor, outputs: int) -> bool:
    if not rows.is_cpu or rows.numel() * outputs < _MIN_MULTIPLY_ADDS:
        return False
    if rows.dtype == torch.float32 and min(rows.shape[1], outputs) > widest_for_onednn():
        return False
    return bool(torch.backends.mkldnn.enabled) and _onednn_works(rows.dtype)


def is_mkl_slow() -> bool:
    return widest_for_onednn() == inf


@cache
def widest_for_onednn() -> float:
    """oneDNN takes an fp32 product whose narrower side is at most this, and MKL the others.

    With AVX-512, oneDNN is faster on narrow ones, and on AMD's processors on all: MKL leaves their
    AVX-512 unused. The choice follows the processor and no timing, so that all runs round alike.
    """
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return 0
    cpuinfo = Path("/proc/cpuinfo")
    description = cpuinfo.read_text() if cpuinfo.exists() else platform.processor()
    return inf if "AuthenticAMD" in description else _NARROW


@cache
def _onednn_works(dtype: torch.dtype) -> bool:
    """Its entry point is private, so try it before trusting it."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not is_x86 or dtype not in (torch.float32, torch.bfloat16):
        return False
    weight = torch.tensor([[1, -2], [3, 1]], dtype=dtype, device="cpu")
    try:
        found = _onednn_linear(weight, weight.t(), weight[0], gelu=True)
    except (AttributeError, RuntimeError, TypeError):
        return False
    expected = F.gelu(weight.double() @ weight.double() + weight[0])
    return torch.allclose(found.double(), expected, atol=1e-2)
