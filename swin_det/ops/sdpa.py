"""Window attention as a gather, torch's fused attention, and a scatter."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from swin_det.ops import window_slots
from swin_det.ops.chunk_attention import attend, gradients
from swin_det.ops.chunking import gather, map_chunks, scatter
from swin_det.ops.first_order import first_order_only
from swin_det.ops.windows import Ints, Pair, relative_position_bias, window_chunks


def unsupported_reason(maps: Tensor, window: Pair, head_width: int, dropout: float) -> str | None:
    if torch.jit.is_tracing():
        return "a trace would keep one image size's indices"
    if torch.onnx.is_in_onnx_export():
        return "ONNX has no translation of its operator"
    if torch.compiler.is_compiling() and dropout:
        return "it has no attention dropout under torch.compile"
    return None


def window_attention(
    qkv: Tensor,
    qkv_bias: Tensor | None,
    bias_table: Tensor,
    window: Pair,
    shift: Pair,
    scale: float,
    dropout: float,
) -> Tensor:
    """The function of `reference.window_attention`: qkv [B, H, W, 3C] to [B, H, W, C]."""
    bias = relative_position_bias(bias_table, window)
    if torch.compiler.is_compiling():
        return _opaque(qkv, qkv_bias, bias, window, shift, scale)
    if window_slots.suits(qkv, window):
        return window_slots.attend(qkv, qkv_bias, bias, window, shift, scale, dropout)
    in_chunk = partial(attend, qkv_bias=qkv_bias, bias=bias, scale=scale, dropout=dropout)
    return map_chunks(in_chunk, qkv, window_chunks(qkv, window, shift))


# To torch.compile this is one operator. Traced, the window counts would tie a graph to a size.
@torch.library.custom_op("swin_det::sdpa_window_attention", mutates_args=())
def _opaque(
    qkv: Tensor, qkv_bias: Tensor | None, bias: Tensor, window: Ints, shift: Ints, scale: float
) -> Tensor:
    in_chunk = partial(attend, qkv_bias=qkv_bias, bias=bias.detach(), scale=scale, dropout=0.0)
    with torch.no_grad():
        return map_chunks(in_chunk, qkv, window_chunks(qkv, window, shift, cached=False))


@torch.library.custom_op("swin_det::sdpa_window_attention_backward", mutates_args=())
def _opaque_gradients(
    grad: Tensor,
    qkv: Tensor,
    qkv_bias: Tensor | None,
    bias: Tensor,
    window: Ints,
    shift: Ints,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    chunks = window_chunks(qkv, window, shift, cached=False)
    in_chunk = partial(gradients, qkv_bias=qkv_bias, bias=bias, scale=scale)
    parts = map(in_chunk, *(gather(chunks, maps.flatten(0, 2)) for maps in (grad, qkv)), chunks)
    grad_qkv, grad_qkv_bias, grad_bias = zip(*parts, strict=True)
    sums = [torch.stack(each).sum(0).to(bias.dtype) for each in (grad_qkv_bias, grad_bias)]
    return scatter(chunks, grad_qkv).view(qkv.shape), sums[0], sums[1]


@_opaque.register_fake
def _output_shape(qkv: Tensor, *others: Any) -> Tensor:
    return qkv.new_empty(*qkv.shape[:3], qkv.shape[3] // 3)


@_opaque_gradients.register_fake
def _gradient_shapes(
    grad: Tensor, qkv: Tensor, qkv_bias: Tensor | None, bias: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    return qkv.new_empty(qkv.shape), bias.new_empty(qkv.shape[3]), bias.new_empty(bias.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


@first_order_only
def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_qkv, grad_qkv_bias, grad_bias = _opaque_gradients(grad, *ctx.saved_tensors, *ctx.settings)
    return grad_qkv, grad_qkv_bias if ctx.needs_input_grad[1] else None, grad_bias, None, None, None


_opaque.register_autograd(_backward, setup_context=_remember)
