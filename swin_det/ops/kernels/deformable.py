"""The kernel of `ops/deformable.py`. Places and sums are in fp32, whatever the values' dtype."""

from math import ceil

import torch
import triton
import triton.language as tl
from torch import Tensor

from swin_det.ops.kernels import power_of_two

_ROWS = 16


@triton.jit
def _place(location: tl.tensor, side: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the pixel before a location, as a float, and how far past that pixel it lies."""
    # These are `grid_sample`'s steps, whose rounding picks the slope at a pixel's centre.
    place = tl.fma((2.0 * location - 1.0) + 1.0, side * 0.5, -0.5)
    place = tl.where(place < -2.0, -2.0, tl.where(place > side + 1.0, side + 1.0, place))
    return tl.floor(place), place - tl.floor(place)  # a NaN stays one


@triton.jit(do_not_specialize=["count", "queries", "pixels"])
def _attend(
    value: tl.tensor,  # [B, pixels, HEADS, WIDTH]
    sizes: tl.tensor,  # [LEVELS, 2]
    locations: tl.tensor,  # [count, LEVELS, POINTS, 2]
    weights: tl.tensor,  # [count, LEVELS, POINTS]
    output: tl.tensor,  # [count, WIDTH]; going backward, its gradient
    grad_value: tl.tensor,  # in fp32; None going forward, as are the next two
    grad_locations: tl.tensor,
    grad_weights: tl.tensor,
    count: tl.tensor,  # B·queries·HEADS
    queries: tl.tensor,
    pixels: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    LEVELS: tl.constexpr,
    POINTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program for some rows, each of which is one head of one query."""
    rows, lanes = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, LANES)
    is_row = rows < count
    present = is_row[:, None] & (lanes < WIDTH)[None, :]
    own = output + rows[:, None] * WIDTH + lanes[None, :]
    maps = (rows // (queries * HEADS) * pixels * HEADS + rows % HEADS) * WIDTH
    if grad_value is None:
        vectors = tl.zeros([ROWS, LANES], tl.float32)
    else:
        vectors = tl.load(own, present, 0.0).to(tl.float32)

    first = 0  # the level's first pixel
    for level in range(LEVELS):
        height = tl.load(sizes + 2 * level).to(tl.int32)
        width = tl.load(sizes + 2 * level + 1).to(tl.int32)
        for point in range(POINTS):
            sample = (rows * LEVELS + level) * POINTS + point
            x = tl.load(locations + 2 * sample, is_row, 0.0).to(tl.float32)
            y = tl.load(locations + 2 * sample + 1, is_row, 0.0).to(tl.float32)
            weight = tl.load(weights + sample, is_row, 0.0).to(tl.float32)
            left, rightward = _place(x, width.to(tl.float32))
            top, downward = _place(y, height.to(tl.float32))
            sampled = tl.zeros([ROWS], tl.float32)
            x_slope, y_slope = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
            for corner in tl.static_range(4):
                column, line = left + corner % 2, top + corner // 2
                x_share = rightward if corner % 2 else 1.0 - rightward
                y_share = downward if corner // 2 else 1.0 - downward
                pixel = first + line.to(tl.int32) * width + column.to(tl.int32)
                is_inside = (column >= 0) & (column < width) & (line >= 0) & (line < height)
                is_read = present & (is_inside & (pixel < pixels))[:, None]
                places = (maps + pixel.to(tl.int64) * HEADS * WIDTH)[:, None] + lanes[None, :]
                found = tl.load(value + places, is_read, 0.0).to(tl.float32)
                share = (weight * x_share * y_share)[:, None]
                if grad_value is None:
                    vectors += found * share
                else:
                    tl.atomic_add(grad_value + places, vectors * share, is_read, sem="relaxed")
                    product = tl.sum(found * vectors, 1)
                    sampled += product * x_share * y_share
                    x_slope += product * y_share * (2 * (corner % 2) - 1)
                    y_slope += product * x_share * (2 * (corner // 2) - 1)
            if grad_value is not None:
                tl.store(grad_weights + sample, sampled, is_row)
                tl.store(grad_locations + 2 * sample, x_slope * weight * width, is_row)
                tl.store(grad_locations + 2 * sample + 1, y_slope * weight * height, is_row)
        first += height * width
    if grad_value is None:
        tl.store(own, vectors, present)


def _launch(
    value: Tensor, sizes: Tensor, locations: Tensor, weights: Tensor, *others: Tensor | None
) -> None:
    (_, pixels, heads, width), (batch, queries, _, levels, points) = value.shape, weights.shape
    given = [each.contiguous() for each in (value, sizes, locations, weights)]
    count, fixed = batch * queries * heads, (heads, width, power_of_two(width), levels, points)
    _attend[(ceil(count / _ROWS),)](*given, *others, count, queries, pixels, *fixed, _ROWS)


def attend(value: Tensor, sizes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    output = value.new_empty(*weights.shape[:2], value.shape[2] * value.shape[3])
    _launch(value, sizes, locations, weights, output, None, None, None)
    return output


def attend_gradients(
    grad: Tensor, value: Tensor, sizes: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grad_value = value.new_zeros(value.shape, dtype=torch.float32)
    others = [each.new_empty(each.shape, dtype=torch.float32) for each in (locations, weights)]
    _launch(value, sizes, locations, weights, grad.contiguous(), grad_value, *others)
    return grad_value, others[0], others[1]
