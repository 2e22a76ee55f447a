"""Window attention in one Triton kernel each way. Its twin in plain torch is `reference.py`."""

import os
from functools import cache
from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops import kernels
from swin_det.ops.first_order import first_order_only
from swin_det.ops.windows import Ints, Pair, table_rows

_IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_MAX_WINDOW_AREA, _MAX_HEAD_WIDTH = 144, 64
_MIN_DOT, _MAX_TILE = 16, 64
# Several for each multiprocessor of a large GPU. Each keeps a partial sum of the bias gradient.
_BACKWARD_PROGRAMS = 1024


def unsupported_reason(maps: Tensor, window: Pair, head_width: int, dropout: float) -> str | None:
    if dropout:
        return "it has no attention dropout"
    if window[0] * window[1] > _MAX_WINDOW_AREA:
        return f"the window {window[0]}x{window[1]} is larger than 12x12"
    if head_width > _MAX_HEAD_WIDTH:
        return f"heads of width {head_width} are wider than {_MAX_HEAD_WIDTH}"
    if maps.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"it does not take {maps.dtype}"
    if torch.jit.is_tracing() or torch.onnx.is_in_onnx_export():
        return "it cannot be traced or exported"
    if _IS_INTERPRETED and maps.is_cpu:
        return None
    if maps.is_cuda and torch.compiler.is_compiling():  # which cannot trace the trial launch
        return None
    return kernels.unavailable_reason(maps.device)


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
    qkv_bias = qkv.new_zeros(qkv.shape[3]) if qkv_bias is None else qkv_bias
    return _attention(qkv, qkv_bias, bias_table, window, shift, scale)[0]


def constants(window: Any, heads: int, head_width: int) -> dict[str, int]:
    """What the kernels are compiled for."""

    def padded(length: int) -> int:
        return max(kernels.power_of_two(length), _MIN_DOT)

    rows, columns = window
    tile = min(padded(rows * columns), _MAX_TILE)
    shape = dict(ROWS=rows, COLUMNS=columns, HEADS=heads, HEAD_WIDTH=head_width)
    return shape | dict(LANES=padded(head_width), TILE=tile, TILES=ceil(rows * columns / tile))


def launch_options(dtype: torch.dtype) -> dict[str, int]:
    """The ones that spill fewest registers on sm_90."""
    return dict(num_warps=8 if dtype == torch.float32 else 4, num_stages=1)


def _prepare(
    qkv: Tensor, qkv_bias: Tensor, table: Tensor, window: Ints
) -> tuple[tuple[Tensor, ...], int, dict[str, int]]:
    """Both kernels' first arguments, the number of windows, and the constants."""
    batch, height, width, channels = qkv.shape
    inputs = (qkv.contiguous(), qkv_bias.to(qkv.dtype).contiguous(), table.t().float().contiguous())
    windows = batch * ceil(height / window[0]) * ceil(width / window[1])
    fixed = constants(window, table.shape[1], channels // 3 // table.shape[1])
    return inputs, windows, fixed | launch_options(qkv.dtype)


def attend(
    qkv: Tensor, qkv_bias: Tensor, table: Tensor, window: Ints, shift: Ints, scale: float
) -> tuple[Tensor, Tensor]:
    """Return the attended values [B, H, W, C], and the log of each softmax's denominator."""
    from swin_det.ops.kernels.attention import forward

    inputs, windows, fixed = _prepare(qkv, qkv_bias, table, window)
    outputs = _empty_outputs(qkv, qkv_bias, table)
    grid = (windows * fixed["TILES"] * fixed["HEADS"],)
    with torch.cuda.device_of(qkv):
        forward[grid](*inputs, *outputs, *qkv.shape[1:3], *shift, scale, **fixed)
    return outputs


def gradients(
    grad: Tensor,
    qkv: Tensor,
    qkv_bias: Tensor,
    table: Tensor,
    output: Tensor,
    log_sums: Tensor,
    window: Ints,
    shift: Ints,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `attend`'s qkv, of its padding [3C] in fp32, and of its table."""
    from swin_det.ops.kernels.attention import backward

    inputs, windows, fixed = _prepare(qkv, qkv_bias, table, window)
    heads, tiles, tile = fixed["HEADS"], fixed["TILES"], fixed["TILE"]
    shares = min(windows, ceil(_BACKWARD_PROGRAMS / (heads * tiles**2)))
    grad_qkv = qkv.new_empty(tiles, *qkv.shape)
    grad_padding = log_sums.new_empty(shares * tiles**2, 2, heads, fixed["LANES"])
    grad_bias = log_sums.new_empty(shares, tiles, tiles, heads, tile, tile)
    tensors = (*inputs, output, log_sums, grad.contiguous(), grad_qkv, grad_padding, grad_bias)
    sizes = (windows, qkv.shape[:3].numel(), *qkv.shape[1:3], *shift)
    with torch.cuda.device_of(qkv):
        backward[heads, tiles**2, shares](*tensors, *sizes, scale, **fixed)

    grad_keys_and_values = grad_padding.sum(0)[..., : fixed["HEAD_WIDTH"]].flatten()  # [2C]
    grad_pairs = grad_bias.sum(0).permute(0, 3, 1, 4, 2).reshape(-1, heads)  # by query, then key
    pairs, is_pair = _pairs_by_row((window[0], window[1]), tiles * tile, table.device)
    return (
        grad_qkv[0] if tiles == 1 else grad_qkv.sum(0, dtype=qkv.dtype),
        F.pad(grad_keys_and_values, (qkv.shape[3] // 3, 0)),
        (grad_pairs[pairs] * is_pair).sum(1).to(table.dtype),
    )


@cache
def _pairs_by_row(window: Pair, side: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the pairs of a query and a key that read each row of the bias table.

    They are places in a square of this side [rows, N], with flags [rows, N, 1] for those that a
    window has. Gathering by them needs no atomics.
    """
    area = window[0] * window[1]
    rows = table_rows(window, torch.device("cpu")).view(area, area)
    queries, keys = torch.arange(area)[:, None], torch.arange(area)
    pairs = torch.full(((2 * window[0] - 1) * (2 * window[1] - 1), area), -1)
    pairs[rows, queries] = queries * side + keys
    pairs = pairs.to(device, non_blocking=True)
    return pairs.clamp(min=0), (pairs >= 0)[..., None]


def _empty_outputs(qkv: Tensor, bias: Tensor, table: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    *grid, channels = qkv.shape
    log_sums = qkv.new_empty(*grid, table.shape[1], dtype=torch.float32)
    return qkv.new_empty(*grid, channels // 3), log_sums


def _empty_gradients(
    grad: Tensor, qkv: Tensor, bias: Tensor, table: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    grad_padding = bias.new_empty(bias.shape, dtype=torch.float32)
    return qkv.new_empty(qkv.shape), grad_padding, table.new_empty(table.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.settings = inputs[3:]


@first_order_only
def _backward(ctx: Any, grad: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(grad, *ctx.saved_tensors, *ctx.settings), None, None, None


# To torch.compile and to autograd, each pass is one operator.
_attention = torch.library.custom_op("swin_det::triton_window_attention", attend, mutates_args=())
_gradients = torch.library.custom_op(
    "swin_det::triton_window_attention_backward", gradients, mutates_args=()
)
_attention.register_fake(_empty_outputs)
_gradients.register_fake(_empty_gradients)
_attention.register_autograd(_backward, setup_context=_remember)
