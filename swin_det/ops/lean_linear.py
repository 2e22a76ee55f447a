"""Linear layers that recompute the norm or GELU before them, and so need not store its output."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_det.ops import matmul
from swin_det.ops.first_order import first_order_only


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, for rows [T, C]."""
    return _Linear.apply(rows, weight, bias, False)


def mlp(rows: Tensor, first: nn.Linear, second: nn.Linear) -> Tensor:
    """`second(gelu(first(rows)))`."""
    if torch.is_grad_enabled():
        hidden = linear(rows, first.weight, first.bias)
        return _Linear.apply(hidden, second.weight, second.bias, True)
    return _product(_product(rows, first.weight, first.bias, True), second.weight, second.bias)


def norm_linear(rows: Tensor, norm: nn.LayerNorm, layer: nn.Linear) -> Tensor:
    """`layer(norm(rows))`."""
    return _NormLinear.apply(rows, layer.weight, layer.bias, norm.weight, norm.bias, norm.eps)


def norm_mlp(rows: Tensor, norm: nn.LayerNorm, first: nn.Linear, second: nn.Linear) -> Tensor:
    """`second(gelu(first(norm(rows))))`."""
    if torch.is_grad_enabled():
        return _Linear.apply(norm_linear(rows, norm, first), second.weight, second.bias, True)
    return mlp(_normalize(rows, norm.weight, norm.bias, norm.eps)[0], first, second)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, gelu_first: bool
    ) -> Tensor:
        ctx.save_for_backward(rows, weight := _autocast(weight))
        ctx.gelu_first = gelu_first
        return _product(F.gelu(rows) if gelu_first else rows, weight, bias)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        inputs = F.gelu(rows) if ctx.gelu_first else rows
        grad_rows, *grad_layer = _product_gradients(ctx, grad, inputs, weight)
        if ctx.gelu_first:
            torch.ops.aten.gelu_backward(grad_rows, rows, grad_input=grad_rows)
        return grad_rows, *grad_layer, None


class _NormLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gain: Tensor,
        offset: Tensor,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(rows, weight := _autocast(weight), gain, offset)
        ctx.eps = eps
        return _product(_normalize(rows, gain, offset, eps)[0], weight, bias)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, gain, offset = ctx.saved_tensors
        rows = _for_norm(rows, gain)
        normed, *statistics = _normalize(rows, gain, offset, ctx.eps)
        grad_normed, *grad_layer = _product_gradients(ctx, grad, normed, weight)
        wanted = [ctx.needs_input_grad[position] for position in (0, 3, 4)]
        grad_rows, *grad_norm = torch.ops.aten.native_layer_norm_backward(
            grad_normed.to(rows.dtype), rows, gain.shape, *statistics, gain, offset, wanted
        )
        return grad_rows, *grad_layer, *grad_norm, None


def _normalize(rows: Tensor, gain: Tensor, offset: Tensor, eps: float) -> tuple[Tensor, ...]:
    """The normed rows, their means and their inverse deviations."""
    return torch.native_layer_norm(_for_norm(rows, gain), gain.shape, gain, offset, eps)


def _for_norm(rows: Tensor, gain: Tensor) -> Tensor:
    """As under autocast: a CPU takes 16-bit rows with fp32 parameters, and CUDA widens them."""
    return rows if rows.is_cpu and gain.dtype == torch.float32 else rows.to(gain.dtype)


def product_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype in which a linear layer with this weight computes."""
    kind = "cuda" if weight.is_meta else weight.device.type  # meta stands in for a GPU in counts
    if torch.is_autocast_enabled(kind) and weight.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return weight.dtype


def _autocast(weight: Tensor) -> Tensor:
    return weight.to(product_dtype(weight))


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
    weight = _autocast(weight)
    bias = None if bias is None else bias.to(weight.dtype)
    return matmul.linear(rows.to(weight.dtype), weight, bias, gelu)


def _product_gradients(
    ctx: Any, grad: Tensor, rows: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Of the rows, the weight and the bias. Autograd casts each to its input's dtype."""
    _, wants_weight, wants_bias, *_ = ctx.needs_input_grad
    wide = torch.promote_types(grad.dtype, torch.float32)  # a GPU widens as it sums, in one kernel
    return (
        matmul.linear(grad, weight.to(grad.dtype).t()),
        matmul.weight_gradient(grad, rows.to(grad.dtype)) if wants_weight else None,
        grad.sum(0, dtype=None if grad.is_cpu else wide) if wants_bias else None,
    )
