"""A whole Swin block as one autograd node, in few kernels.

The node takes the residual stream and the last block's branch, not yet added, and returns the same
pair. Each addition then shares a kernel with the norm beside it. V1 and V2 differ only in which
norms those are, and in V2's rescaling of queries and keys.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops import cosine, triton_attention
from swin_det.ops.add_norm import Norm, add_norm, add_norm_gradients
from swin_det.ops.first_order import first_order_only
from swin_det.ops.windows import Pair


class Weights(NamedTuple):
    """A block's weights. The first norm is beside the addition before attention."""

    gain1: Tensor | None  # V2 has none where there is nothing to add
    offset1: Tensor | None
    gain2: Tensor
    offset2: Tensor
    table: Tensor  # [(2Wh-1)(2Ww-1), heads]
    head_scales: Tensor | None  # [heads], for V2
    qkv: Tensor
    qkv_bias: Tensor
    proj: Tensor
    proj_bias: Tensor
    fc1: Tensor
    fc1_bias: Tensor
    fc2: Tensor
    fc2_bias: Tensor


_FIRST_LINEAR = Weights._fields.index("qkv")


class Settings(NamedTuple):
    grid: torch.Size  # B, H, W
    window: Pair
    shift: Pair
    logit_scale: float
    eps: tuple[float, float]  # of the two norms
    scales: tuple[Tensor | None, Tensor | None]  # [B], on the given branch and on attention's
    dtype: torch.dtype  # of the products
    keeps_for_backward: bool


def run_block(
    tokens: Tensor, branch: Tensor | None, weights: Weights, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Take the stream [T, C] and a branch to add, and return the stream and the MLP's branch."""
    return _Block.apply(settings, tokens, branch, *weights)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: Settings, tokens: Tensor, branch: Tensor | None, *given: Any
    ) -> tuple[Tensor, Tensor]:
        weights = Weights(*given[:_FIRST_LINEAR], *_cast(given[_FIRST_LINEAR:], settings.dtype))
        first, second = _norms(weights, settings)
        ctx.settings, ctx.branch_dtype = settings, None if branch is None else branch.dtype
        # In inference nothing is kept, so each tensor is freed as soon as it has been used.
        kept: list[Tensor | None] | None = [] if settings.keeps_for_backward else None

        if first is None:
            inputs = tokens.to(settings.dtype)
        else:
            tokens, inputs = add_norm(tokens, branch, settings.scales[0], first, settings.dtype)
        _keep(kept, branch if second.is_on_branch else tokens)
        branch = _attention(inputs, weights, settings, kept)
        tokens, inputs = add_norm(tokens, branch, settings.scales[1], second, settings.dtype)
        _keep(kept, branch if second.is_on_branch else tokens)
        del branch
        output = _mlp(inputs, weights, kept)
        if kept is not None:
            ctx.save_for_backward(*weights, *kept)
        return tokens, output

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_tokens: Tensor, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        settings, saved = ctx.settings, ctx.saved_tensors
        weights = Weights(*saved[: len(Weights._fields)])
        unnormed1, *of_attention, unnormed2, mlp_inputs, hidden = saved[len(weights) :]
        first, second = _norms(weights, settings)
        ones = hidden.new_ones(len(hidden))

        grad_inputs, of_mlp = _mlp_gradients(grad_output, mlp_inputs, hidden, weights, ones)
        grad_tokens = grad_tokens.contiguous()
        grad_tokens, grad_branch, *of_second = add_norm_gradients(
            unnormed2, grad_tokens, grad_inputs, settings.scales[1], second, settings.dtype
        )
        assert grad_branch is not None
        grad_inputs, of_logits, of_layers, grad_padding = _attention_gradients(
            grad_branch, of_attention, weights, settings, ones
        )
        of_layers = _cast([*of_layers, *of_mlp], second.gain.dtype)
        of_layers[1] += grad_padding  # a padding token is the qkv bias
        of_others = (*of_second, *of_logits, *of_layers)
        if first is None:
            return None, grad_tokens + grad_inputs, None, None, None, *of_others
        of_first = add_norm_gradients(
            unnormed1, grad_tokens, grad_inputs, settings.scales[0], first, ctx.branch_dtype
        )
        return None, *of_first, *of_others


def _norms(weights: Weights, settings: Settings) -> tuple[Norm | None, Norm]:
    is_v2 = weights.head_scales is not None
    second = Norm(weights.gain2, weights.offset2, settings.eps[1], is_v2)
    if weights.gain1 is None or weights.offset1 is None:
        return None, second
    return Norm(weights.gain1, weights.offset1, settings.eps[0], is_v2), second


def _keep(kept: list[Tensor | None] | None, *tensors: Tensor | None) -> None:
    if kept is not None:
        kept += tensors


def _cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return them in this dtype, cast by one kernel."""
    if all(tensor.dtype == dtype for tensor in tensors):
        return list(tensors)
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return copies


def _layer_gradients(grad: Tensor, inputs: Tensor, ones: Tensor) -> list[Tensor]:
    """Return those of a linear layer's weight and bias."""
    return [grad.t() @ inputs, grad.t() @ ones]  # a GPU sums columns faster as a product


def _attention(
    inputs: Tensor, weights: Weights, settings: Settings, kept: list[Tensor | None] | None
) -> Tensor:
    qkv, factors = F.linear(inputs, weights.qkv, weights.qkv_bias), None
    if weights.head_scales is not None:
        factors = cosine.set_lengths_(qkv, weights.head_scales)
    qkv = qkv.unflatten(0, settings.grid)
    attended, log_sums = triton_attention.attend(
        qkv, weights.qkv_bias, weights.table, *_windowing(settings)
    )
    _keep(kept, inputs, qkv, factors, attended, log_sums)
    return F.linear(attended.flatten(0, 2), weights.proj, weights.proj_bias)


def _attention_gradients(
    grad: Tensor, kept: list[Any], weights: Weights, settings: Settings, ones: Tensor
) -> tuple[Tensor, list[Tensor | None], list[Tensor], Tensor]:
    """Return those of its input, of the table and head scales, of its layers, and of padding."""
    inputs, qkv, factors, attended, log_sums = kept
    grad_attended, bias = (grad @ weights.proj).view_as(attended), weights.qkv_bias
    grad_qkv, grad_padding, grad_table = triton_attention.gradients(
        grad_attended, qkv, bias, weights.table, attended, log_sums, *_windowing(settings)
    )
    grad_qkv, grad_scales = grad_qkv.flatten(0, 2), None
    if weights.head_scales is not None:
        rescaled = qkv.flatten(0, 2)
        grad_scales = cosine.set_lengths_backward_(grad_qkv, rescaled, factors, weights.head_scales)
    of_layers = _layer_gradients(grad_qkv, inputs, ones)
    of_layers += _layer_gradients(grad, attended.flatten(0, 2), ones)
    return grad_qkv @ weights.qkv, [grad_table, grad_scales], of_layers, grad_padding


def _windowing(settings: Settings) -> tuple[list[int], list[int], float]:
    return list(settings.window), list(settings.shift), settings.logit_scale


def _mlp(inputs: Tensor, weights: Weights, kept: list[Tensor | None] | None) -> Tensor:
    hidden = F.linear(inputs, weights.fc1, weights.fc1_bias)
    _keep(kept, inputs, hidden)  # the GELU is computed again, which spares keeping its output
    active = torch.ops.aten.gelu_(hidden) if kept is None else F.gelu(hidden)
    return F.linear(active, weights.fc2, weights.fc2_bias)


def _mlp_gradients(
    grad: Tensor, inputs: Tensor, hidden: Tensor, weights: Weights, ones: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Return those of its input and of its layers."""
    of_second = _layer_gradients(grad, F.gelu(hidden), ones)
    grad_hidden = grad @ weights.fc2
    torch.ops.aten.gelu_backward(grad_hidden, hidden, grad_input=grad_hidden)
    return grad_hidden @ weights.fc1, _layer_gradients(grad_hidden, inputs, ones) + of_second
