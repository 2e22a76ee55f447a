"""Window attention for training on a GPU, in few kernels: the whole map is one batch of windows.

A slot is a place in a window. One index lists the slots of all tokens, then those of the padding.
It is a permutation, so both passes copy rows, and neither needs atomic adds.
"""

from typing import Any

import torch
from torch import Tensor

from swin_det.ops.chunk_attention import fused_attention
from swin_det.ops.first_order import first_order_only
from swin_det.ops.windows import GPU_MAX_WINDOWS, Pair, kept_on_device, pad_amount, shift_mask

_BIAS_ALIGNMENT = 8  # values; torch would copy a bias whose lines are not aligned


def suits(qkv: Tensor, window: Pair) -> bool:
    if qkv.is_cpu or not torch.is_grad_enabled():
        return False
    return _window_grid(qkv.shape[:3], window).numel() <= GPU_MAX_WINDOWS


def attend(
    qkv: Tensor,
    qkv_bias: Tensor | None,
    bias: Tensor,
    window: Pair,
    shift: Pair,
    scale: float,
    dropout: float,
) -> Tensor:
    """qkv [B, H, W, 3C] to [B, H, W, C]. `bias` is [heads, N, N]; padding equals `qkv_bias`."""
    slots = kept_on_device(_slots, qkv, qkv.shape[:3], window, shift)
    masks = kept_on_device(_masks, qkv, window, shift) if any(shift) else None
    grid, (heads, area, _) = _window_grid(qkv.shape[:3], window), bias.shape
    parts = _ToSlots.apply(qkv.flatten(0, 2), qkv_bias, slots)
    query, key, value = (part.view(grid.numel(), area, heads, -1).transpose(1, 2) for part in parts)
    full_bias = _ForWindows.apply(bias, masks, grid, qkv.dtype)
    attended = fused_attention(query, key, value, full_bias, scale, dropout).transpose(1, 2)
    rows = _ToTokens.apply(attended.reshape(len(slots), -1), slots, qkv.shape[:3].numel())
    return rows.unflatten(0, qkv.shape[:3])


def _window_grid(shape: torch.Size, window: Pair) -> torch.Size:
    """Return the number of images, and of each one's rows and columns of windows."""
    sides = zip(shape[1:], window, strict=True)
    return torch.Size(
        [shape[0], *((side + pad_amount(side, size)) // size for side, size in sides)]
    )


def _slots(shape: torch.Size, window: Pair, shift: Pair, device: torch.device) -> Tensor:
    (_, height, width), grid = shape, _window_grid(shape, window)
    numbers = torch.arange(grid.numel() * window[0] * window[1], device=device)
    of_pixel = numbers.view(*grid, *window).transpose(2, 3).flatten(3).flatten(1, 2)
    if any(shift):
        of_pixel = of_pixel.roll(shift, dims=(1, 2))  # [B, padded H, padded W]
    parts = (of_pixel[:, :height, :width], of_pixel[:, :height, width:], of_pixel[:, height:])
    return torch.cat([part.flatten() for part in parts])


def _masks(window: Pair, shift: Pair, device: torch.device) -> list[Tensor]:
    """Return the shift masks of the last column of windows, the last row, and the corner."""
    return [shift_mask(window, shift, edge, device) for edge in (1, 2, 3)]


class _ToSlots(torch.autograd.Function):
    """From qkv [T, 3C] to the queries, keys and values, each [slots, C]."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, padding: Tensor | None, slots: Tensor) -> tuple[Tensor, ...]:
        ctx.slots, ctx.tokens = slots, len(qkv)
        result = qkv.new_empty(len(slots), qkv.shape[1]).index_copy_(0, slots[: len(qkv)], qkv)
        if len(rest := slots[len(qkv) :]) and padding is not None:
            result.index_copy_(0, rest, padding.to(qkv.dtype).expand(len(rest), -1))
        elif len(rest):
            result.index_fill_(0, rest, 0)
        return result.chunk(3, dim=1)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows = grads[0].new_empty(len(ctx.slots), 3 * grads[0].shape[1])
        for grad, columns in zip(grads, rows.chunk(3, dim=1), strict=True):
            torch.index_select(grad, 0, ctx.slots, out=columns)
        wide = torch.promote_types(rows.dtype, torch.float32)
        grad_padding = rows[ctx.tokens :].sum(0, dtype=wide) if ctx.needs_input_grad[1] else None
        return rows[: ctx.tokens], grad_padding, None


class _ToTokens(torch.autograd.Function):
    """From [slots, C] to [T, C]."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, slots: Tensor, tokens: int) -> Tensor:
        ctx.slots = slots
        return rows.index_select(0, slots[:tokens])

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slots = ctx.slots
        rows = grad.new_empty(len(slots), grad.shape[1]).index_copy_(0, slots[: len(grad)], grad)
        if len(slots) > len(grad):
            rows.index_fill_(0, slots[len(grad) :], 0)
        return rows, None, None


class _ForWindows(torch.autograd.Function):
    """From the bias [heads, N, N] to each window's, with its shift mask: [windows, heads, N, N]."""

    @staticmethod
    def forward(
        ctx: Any, bias: Tensor, masks: list[Tensor] | None, grid: torch.Size, dtype: torch.dtype
    ) -> Tensor:
        heads, area, _ = bias.shape
        stored = (1, 1, 1) if masks is None else grid  # with no masks, all windows share one
        line = area + pad_amount(area, _BIAS_ALIGNMENT)
        result = bias.new_zeros(*stored, heads, area, line, dtype=dtype)[..., :area]
        if masks is None:
            result.copy_(bias)
        else:
            result[:, :-1, :-1] = bias
            edges = (result[:, :-1, -1], result[:, -1, :-1], result[:, -1, -1])
            for windows, mask in zip(edges, masks, strict=True):
                torch.add(bias.expand_as(windows), mask, out=windows)
        return result.flatten(0, 2).expand(grid.numel(), -1, -1, -1)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.sum(0, dtype=torch.promote_types(grad.dtype, torch.float32)), None, None, None
