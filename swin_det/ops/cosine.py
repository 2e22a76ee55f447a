"""Swin V2's cosine attention, as ordinary attention over rescaled queries and keys.

Each head's key gets length 1, and its query the length that is the head's logit scale.
"""

from typing import Any

import torch
from torch import Tensor

from swin_det.ops.first_order import first_order_only

_MIN_LENGTH = 1e-12  # as in torch's `normalize`


def rescaled(qkv: Tensor, scales: Tensor) -> Tensor:
    """qkv [..., 3C] to the same, for `scales` [heads]."""
    query, key, value = qkv.unflatten(-1, (3, scales.shape[0], -1)).unbind(-3)
    parts = [(_unit(query) * scales[:, None]).to(qkv.dtype), _unit(key).to(qkv.dtype), value]
    return torch.cat(parts, -2).flatten(-2)


def _unit(vectors: Tensor) -> Tensor:
    """A padding token's key is 0. It stays 0, with no gradient, as fp16 could not hold it."""
    vectors = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
    squares = (vectors * vectors).sum(-1, keepdim=True)
    return vectors * (squares.clamp(min=_MIN_LENGTH**2).rsqrt() * (squares > 0))


def rescale_(qkv: Tensor, scales: Tensor) -> Tensor:
    """`rescaled` for qkv [T, 3C], in place. The backward pass needs only the result."""
    return _Rescale.apply(qkv, scales)


class _Rescale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, scales: Tensor) -> Tensor:
        factors = set_lengths_(qkv, scales)
        ctx.mark_dirty(qkv)
        ctx.save_for_backward(qkv, factors, scales)
        return qkv

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        grad = grad.clone(memory_format=torch.contiguous_format)
        return grad, set_lengths_backward_(grad, *ctx.saved_tensors)


def set_lengths_(qkv: Tensor, scales: Tensor) -> Tensor:
    """Rescale qkv [T, 3C] in place, outside autograd. Return the factors [T, 2·heads, 1]."""
    vectors, wide = _queries_and_keys(qkv, scales), torch.promote_types(qkv.dtype, torch.float32)
    lengths = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True, dtype=wide)
    factors = (_lengths_after(scales) / lengths.clamp(min=_MIN_LENGTH)).mul_(lengths > 0)
    vectors.mul_(factors)
    return factors


def set_lengths_backward_(grad: Tensor, qkv: Tensor, factors: Tensor, scales: Tensor) -> Tensor:
    """Turn the rescaled qkv's gradient into the original's, in place. Return that of the scales."""
    vectors, grad_vectors = (_queries_and_keys(each, scales) for each in (qkv, grad))
    along = (vectors.to(factors.dtype) * grad_vectors).sum(-1, keepdim=True)  # [T, 2·heads, 1]
    # What would only lengthen a vector has no effect.
    grad_vectors.addcmul_(vectors, along / _lengths_after(scales) ** 2, value=-1).mul_(factors)
    return along[:, : len(scales), 0].sum(0) / scales


def _queries_and_keys(qkv: Tensor, scales: Tensor) -> Tensor:
    """A view [T, 2·heads, C / heads]."""
    return qkv.unflatten(1, (3 * len(scales), -1))[:, : 2 * len(scales)]


def _lengths_after(scales: Tensor) -> Tensor:
    """[2·heads, 1]"""
    return torch.cat([scales, torch.ones_like(scales)])[:, None]
