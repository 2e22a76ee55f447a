"""A residual addition and the layer norm beside it, as one pass over the tokens."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.first_order import first_order_only
from swin_det.ops.kernels import with_kernel


class Norm(NamedTuple):
    gain: Tensor  # [C]
    offset: Tensor  # [C]
    eps: float
    is_on_branch: bool = False  # as in Swin V2; otherwise it follows the addition


@with_kernel
def add_norm(
    tokens: Tensor, branch: Tensor | None, scale: Tensor | None, norm: Norm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Add a branch to the residual stream, and prepare the next layer's input.

    Args:
        tokens: The stream [T, C].
        branch: What to add [T, C]. It may be None, unless the norm is on the branch.
        scale: The factor on each image's branch [B], for stochastic depth.
        norm: The norm, of the sum or of the branch.
        dtype: That of the next layer.

    Returns:
        The sum, in the dtype of the norm's weights, and the next layer's input, which is the normed
        sum or, if the norm is on the branch, the sum itself. With no branch, the sum is `tokens`.
    """
    total = tokens
    if branch is not None:
        branch = _normed(branch, norm) if norm.is_on_branch else branch.float()
        total = (tokens.float() + _scaled(branch, scale)).to(norm.gain.dtype)
    inputs = total if norm.is_on_branch else _normed(total, norm)
    return total, inputs.to(dtype, copy=True)


@with_kernel
def add_norm_gradients(
    unnormed: Tensor,
    grad_total: Tensor | None,
    grad_inputs: Tensor | None,
    scale: Tensor | None,
    norm: Norm,
    branch_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Return the gradients of `add_norm`'s tokens, branch, gain and offset.

    Args:
        unnormed: What went into the norm [T, C], which is the sum or the branch.
        grad_total: The gradient of the sum [T, C], if that was used.
        grad_inputs: The gradient of the next layer's input [T, C], if that was used.
        scale: As in the forward pass.
        norm: As in the forward pass.
        branch_dtype: The dtype of the branch, or None if there was none.
    """
    zeros = torch.zeros_like(unnormed, dtype=torch.float32)
    grad_total, grad_inputs = (zeros if g is None else g.float() for g in (grad_total, grad_inputs))
    if norm.is_on_branch:
        grad_tokens = grad_total + grad_inputs
        grad_branch, *grad_norm = _norm_gradients(unnormed, _scaled(grad_tokens, scale), norm)
    else:
        grad_tokens, *grad_norm = _norm_gradients(unnormed, grad_inputs, norm)
        grad_tokens += grad_total
        grad_branch = _scaled(grad_tokens, scale)
    narrow = None if branch_dtype is None else grad_branch.to(branch_dtype, copy=True)
    return grad_tokens.to(norm.gain.dtype), narrow, grad_norm[0], grad_norm[1]


def _normed(rows: Tensor, norm: Norm) -> Tensor:
    return F.layer_norm(
        rows.float(), norm.gain.shape, norm.gain.float(), norm.offset.float(), norm.eps
    )


def _norm_gradients(rows: Tensor, grad: Tensor, norm: Norm) -> tuple[Tensor, ...]:
    rows, gain, offset = rows.float(), norm.gain.float(), norm.offset.float()
    _, *statistics = torch.native_layer_norm(rows, gain.shape, gain, offset, norm.eps)
    backward = torch.ops.aten.native_layer_norm_backward
    return backward(grad, rows, gain.shape, *statistics, gain, offset, [True] * 3)


def _scaled(rows: Tensor, scale: Tensor | None) -> Tensor:
    if scale is None:
        return rows
    return (rows.view(len(scale), -1) * scale[:, None]).view_as(rows)


def differentiable_add_norm(
    tokens: Tensor, branch: Tensor | None, scale: Tensor | None, norm: Norm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return `add_norm` of these, as one autograd node."""
    total, inputs = _AddNorm.apply(tokens, branch, scale, *norm, dtype)
    return tokens if branch is None else total, inputs


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, branch: Tensor | None, scale: Tensor | None, *others: Any
    ) -> tuple[Tensor | None, Tensor]:
        norm, dtype = Norm(*others[:-1]), others[-1]
        total, inputs = add_norm(tokens.contiguous(), branch, scale, norm, dtype)
        ctx.save_for_backward(branch if norm.is_on_branch else total, scale, *norm[:2])
        ctx.options, ctx.branch_dtype = norm[2:], None if branch is None else branch.dtype
        ctx.set_materialize_grads(False)
        return None if branch is None else total, inputs

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        unnormed, scale, gain, offset = ctx.saved_tensors
        grad_total, grad_inputs = (None if g is None else g.contiguous() for g in grads)
        norm = Norm(gain, offset, *ctx.options)
        grad_tokens, grad_branch, *grad_norm = add_norm_gradients(
            unnormed, grad_total, grad_inputs, scale, norm, ctx.branch_dtype
        )
        return grad_tokens, grad_branch, None, *grad_norm, None, None, None
