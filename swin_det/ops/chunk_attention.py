"""Attention within one chunk of windows, with a backward pass that needs only qkv."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.attention_choice import without_cudnn_attention
from swin_det.ops.first_order import first_order_only
from swin_det.ops.windows import Chunk


def attend(
    qkv: Tensor, chunk: Chunk, qkv_bias: Tensor | None, bias: Tensor, scale: float, dropout: float
) -> Tensor:
    """A chunk's qkv [T, 3C] to [T, C]. `bias` is [heads, N, N]; padding equals `qkv_bias` [3C]."""
    # SDPA's fused CPU kernel gives no gradient for a bias, and its other one stores the weights.
    if qkv.is_cpu and torch.is_grad_enabled() and not dropout:
        return _Recomputed.apply(qkv, chunk, qkv_bias, bias, scale)
    return _forward(qkv, chunk, qkv_bias, bias, scale, dropout)


def _forward(
    qkv: Tensor, chunk: Chunk, qkv_bias: Tensor | None, bias: Tensor, scale: float, dropout: float
) -> Tensor:
    parts = _by_head(_padded(qkv, chunk, qkv_bias), bias, parts=3)
    if qkv.is_cpu and qkv.dtype == torch.bfloat16 and not dropout:
        # On windows this small, SDPA's bf16 kernel takes twice as long.
        query, key, value = parts.contiguous()
        attended = _weights(query, key, chunk, bias, scale).to(qkv.dtype) @ value
        return _unpadded(attended.transpose(1, 2).reshape(-1, qkv.shape[1] // 3), chunk)
    outputs = []
    for run, mask in chunk.runs:
        # The fused CPU kernel takes a 4-D bias only, and broadcasts it over the windows.
        shared = (bias if mask is None else bias + mask)[None].to(qkv.dtype)
        query, key, value = parts[:, run]
        output = fused_attention(query, key, value, shared, scale, dropout)
        outputs.append(output.transpose(1, 2))  # [windows, N, heads, C / heads]
    joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return _unpadded(joined.reshape(-1, qkv.shape[1] // 3), chunk)


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, dropout: float
) -> Tensor:
    """torch's attention, over [windows, heads, N, C / heads]."""
    with without_cudnn_attention() if query.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(query, key, value, bias, dropout, scale=scale)


def _weights(query: Tensor, key: Tensor, chunk: Chunk, bias: Tensor, scale: float) -> Tensor:
    """The softmax [windows, heads, N, N], in fp32 at least."""
    if query.dtype == torch.float16:  # the unscaled product could overflow
        query, scale = query * scale, 1.0
    logits = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32))
    torch.add(bias, logits, alpha=scale, out=logits)
    for run, mask in chunk.runs:
        if mask is not None:
            logits[run].add_(mask)
    return torch.softmax(logits, -1, out=logits)


def gradients(
    grad: Tensor, qkv: Tensor, chunk: Chunk, qkv_bias: Tensor | None, bias: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Of `attend`'s qkv, qkv_bias and bias, from that of its output [T, C]."""
    with torch.autocast(qkv.device.type, enabled=False):
        query, key, value = _by_head(_padded(qkv, chunk, qkv_bias), bias, parts=3).contiguous()
        grad = _by_head(_padded(grad, chunk, None), bias, parts=1)[0].contiguous()
        weights = _weights(query, key, chunk, bias, scale)
        wide = weights.dtype
        grad_logits = torch._softmax_backward_data((grad @ value.mT).to(wide), weights, -1, wide)
        grad_bias = grad_logits.sum(0)

        grad_slots = qkv.new_empty(len(query) * bias.shape[1], qkv.shape[1])  # [windows·N, 3C]
        grad_query, grad_key, grad_value = _by_head(grad_slots, bias, parts=3)
        grad_products = grad_logits.mul_(scale).to(qkv.dtype)
        grad_query.copy_(grad_products @ key)
        grad_key.copy_(grad_products.mT @ query)
        grad_value.copy_(weights.to(qkv.dtype).mT @ grad)
    padding = grad_slots[:0] if chunk.padding_slots is None else grad_slots[chunk.padding_slots]
    return _unpadded(grad_slots, chunk), padding.sum(0, dtype=wide), grad_bias


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, chunk: Chunk, qkv_bias: Tensor | None, bias: Tensor, scale: float
    ) -> Tensor:
        ctx.save_for_backward(qkv, qkv_bias, bias)
        ctx.chunk, ctx.scale = chunk, scale
        return _forward(qkv, chunk, qkv_bias, bias.detach(), scale, dropout=0.0)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, qkv_bias, bias = ctx.saved_tensors
        grad_qkv, grad_pad, grad_bias = gradients(grad, qkv, ctx.chunk, qkv_bias, bias, ctx.scale)
        return grad_qkv, None, None if qkv_bias is None else grad_pad, grad_bias, None


def _padded(rows: Tensor, chunk: Chunk, padding: Tensor | None) -> Tensor:
    """[T, C] to [windows·N, C]."""
    if chunk.row_of_slot is None:
        return rows
    slots = rows.index_select(0, chunk.row_of_slot)
    # Assigning a plain 0 would copy it from the host.
    slots[chunk.padding_slots] = rows.new_zeros(()) if padding is None else padding.to(rows.dtype)
    return slots


def _unpadded(slots: Tensor, chunk: Chunk) -> Tensor:
    return slots if chunk.token_slots is None else slots.index_select(0, chunk.token_slots)


def _by_head(slots: Tensor, bias: Tensor, parts: int) -> Tensor:
    """View [windows·N, parts·C] as [parts, windows, heads, N, C / heads]."""
    heads, area, _ = bias.shape
    return slots.unflatten(1, (parts, heads, -1)).unflatten(0, (-1, area)).permute(2, 0, 3, 1, 4)
