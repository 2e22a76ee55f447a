"""The kernels of `ops/pooling.py`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from swin_det.ops.kernels import power_of_two

# With one sample to a pixel, samples are over half a pixel apart, and this many hold all that
# can touch one pixel.
_NEAR_SAMPLES = 8
_MASK_SAMPLES = 8  # that are read side by side


@triton.jit
def _bins(
    start: tl.tensor, end: tl.tensor, index: tl.tensor, SIZE: tl.constexpr, RATIO: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Along one axis of a box: where these bins begin, their length, and the samples in each."""
    # A rougher division could carry a whole number past the `ceil`.
    step = tl.div_rn((end - 0.5) - (start - 0.5), SIZE * 1.0)
    samples = tl.math.ceil(step)
    if RATIO > 0:
        samples = tl.zeros_like(step) + RATIO
    return start - 0.5 + index * step, step, samples


@triton.jit
def _place(origin: tl.tensor, step: tl.tensor, samples: tl.tensor, number: tl.tensor) -> tl.tensor:
    return origin + tl.div_rn((number + 0.5) * step, tl.maximum(samples, 1.0))


@triton.jit
def _reach(
    origin: tl.tensor, step: tl.tensor, samples: tl.tensor, side: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first pixel that a bin's samples touch, and the one after the last."""
    first = tl.floor(_place(origin, step, samples, tl.zeros_like(samples))).to(tl.int32)
    last = tl.floor(_place(origin, step, samples, samples - 1.0)).to(tl.int32)
    return tl.minimum(tl.maximum(first, 0), side - 1), tl.minimum(last, side - 2) + 2


@triton.jit
def _weight(
    pixel: tl.tensor,
    origin: tl.tensor,
    spacing: tl.tensor,
    samples: tl.tensor,
    side: tl.tensor,
    RATIO: tl.constexpr,
    NEAR: tl.constexpr,
) -> tl.tensor:
    """Return a pixel's weight in a bin along one axis, summed over the samples near it."""
    numbers = tl.arange(0, NEAR).to(tl.float32)
    if RATIO == 0:
        numbers += tl.maximum(tl.floor((pixel - 1 - origin) / tl.maximum(spacing, 0.5) - 0.5), 0.0)
    places = origin + (numbers + 0.5) * spacing
    counts = (numbers < samples) & (places >= -1.0) & (places <= side)
    places = tl.minimum(tl.maximum(places, 0.0), side - 1.0)
    return tl.sum(tl.where(counts, tl.maximum(1.0 - tl.abs(places - pixel), 0.0), 0.0), 0)


@triton.jit
def _pool(
    pixels: tl.tensor,  # [P, C]; going backward, their gradient in fp32
    boxes: tl.tensor,  # [K, 4]
    maps: tl.tensor,  # [K, 3]
    regions: tl.tensor,  # [K, SIZE, SIZE, C]; going backward, their gradient
    BACKWARD: tl.constexpr,
    C: tl.constexpr,
    LANES: tl.constexpr,
    SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    NEAR: tl.constexpr,
) -> None:
    """One program for each bin. It visits each pixel once, however many samples share it."""
    program, lanes = tl.program_id(0), tl.arange(0, LANES)
    box, row, column = program // (SIZE * SIZE), program // SIZE % SIZE, program % SIZE
    first = tl.load(maps + 3 * box)
    height, width = (
        tl.load(maps + 3 * box + 1).to(tl.int32),
        tl.load(maps + 3 * box + 2).to(tl.int32),
    )
    corners = boxes + 4 * box
    x0, x_step, across = _bins(tl.load(corners), tl.load(corners + 2), column, SIZE, RATIO)
    y0, y_step, down = _bins(tl.load(corners + 1), tl.load(corners + 3), row, SIZE, RATIO)
    left, right = _reach(x0, x_step, across, width)
    top, bottom = _reach(y0, y_step, down, height)
    bottom = tl.where(across * down > 0, bottom, top)  # padding has no area, and costs nothing
    x_spacing, y_spacing = x_step / tl.maximum(across, 1.0), y_step / tl.maximum(down, 1.0)
    samples = tl.maximum(across * down, 1.0)

    region = regions + program.to(tl.int64) * C + lanes
    if BACKWARD:
        values = tl.load(region, lanes < C, 0.0).to(tl.float32) / samples
    else:
        values = tl.zeros([LANES], tl.float32)
    for y in range(top, bottom):
        y_weight = _weight(y, y0, y_spacing, down, height, RATIO, NEAR)
        for x in range(left, right):
            weight = y_weight * _weight(x, x0, x_spacing, across, width, RATIO, NEAR)
            pixel = pixels + (first + y * width + x) * C + lanes
            if BACKWARD:
                tl.atomic_add(pixel, values * weight, lanes < C, sem="relaxed")
            else:
                values += tl.load(pixel, lanes < C, 0.0).to(tl.float32) * weight
    if not BACKWARD:
        tl.store(region, values / samples, lanes < C)


def _launch(
    pixels: Tensor, boxes: Tensor, maps: Tensor, regions: Tensor, ratio: int, backward: bool
) -> None:
    count, size, _, width = regions.shape
    near = power_of_two(max(ratio, 2)) if ratio else _NEAR_SAMPLES
    fixed: dict[str, Any] = dict(C=width, LANES=power_of_two(width), SIZE=size, RATIO=ratio)
    tensors = (pixels, boxes.contiguous(), maps.contiguous(), regions)
    _pool[(count * size * size,)](*tensors, backward, **fixed, NEAR=near, num_warps=1)


def pool(pixels: Tensor, boxes: Tensor, maps: Tensor, size: int, ratio: int) -> Tensor:
    regions = pixels.new_empty(len(boxes), size, size, pixels.shape[1])
    _launch(pixels.contiguous(), boxes, maps, regions, ratio, backward=False)
    return regions


def pool_gradient(grad: Tensor, boxes: Tensor, maps: Tensor, count: int, ratio: int) -> Tensor:
    sums = grad.new_zeros(count, grad.shape[3], dtype=torch.float32)
    _launch(sums, boxes, maps, grad.contiguous(), ratio, backward=True)
    return sums


@triton.jit
def _along_line(
    mask: tl.tensor, y: tl.tensor, x: tl.tensor, width: tl.tensor, height: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return a cropped mask's values at x and at x + 1. It is 0 outside the crop."""
    at, is_line = mask + y * width + x, (y >= 0) & (y < height)
    near = tl.load(at, is_line & (x >= 0) & (x < width), 0)
    far = tl.load(at + 1, is_line & (x >= -1) & (x < width - 1), 0)
    return near.to(tl.float32), far.to(tl.float32)


@triton.jit
def _pool_masks(
    masks: tl.tensor,
    crops: tl.tensor,  # [K, 5]
    boxes: tl.tensor,  # [K, 4]
    sides: tl.tensor,  # [K, 2]
    shares: tl.tensor,  # [K, SIZE, SIZE]
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,  # SIZE, rounded up to a power of two
    SAMPLES: tl.constexpr,
) -> None:
    """One program for each row of a box's bins."""
    box, row, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, COLUMNS)
    crop, corners = crops + 5 * box, boxes + 4 * box
    mask = masks + tl.load(crop)
    left, top = tl.load(crop + 1).to(tl.int32), tl.load(crop + 2).to(tl.int32)
    width, height = tl.load(crop + 3).to(tl.int32), tl.load(crop + 4).to(tl.int32)
    last_x, last_y = tl.load(sides + 2 * box) - 1.0, tl.load(sides + 2 * box + 1) - 1.0
    x0, x_step, across = _bins(tl.load(corners), tl.load(corners + 2), columns[:, None], SIZE, 0)
    y0, y_step, down = _bins(tl.load(corners + 1), tl.load(corners + 3), row, SIZE, 0)

    covered = tl.zeros([COLUMNS, SAMPLES], tl.float32)
    for line in range(down.to(tl.int32)):
        y = _place(y0, y_step, down, tl.zeros_like(down) + line)
        y = tl.minimum(tl.maximum(y, 0.0), last_y)
        upper = y.to(tl.int32)
        for first in range(0, across.to(tl.int32), SAMPLES):
            numbers = (first + tl.arange(0, SAMPLES)).to(tl.float32)[None, :]
            x = tl.minimum(tl.maximum(_place(x0, x_step, across, numbers), 0.0), last_x)
            near = x.to(tl.int32)
            a, b = _along_line(mask, upper - top, near - left, width, height)
            c, d = _along_line(mask, upper + 1 - top, near - left, width, height)
            above, below = a + (b - a) * (x - near), c + (d - c) * (x - near)
            covered += tl.where(numbers < across, above + (below - above) * (y - upper), 0.0)
    means = tl.div_rn(tl.sum(covered, 1), tl.maximum(across * down, 1.0))
    tl.store(shares + (box * SIZE + row) * SIZE + columns, means, columns < SIZE)


def pool_masks(masks: Tensor, crops: Tensor, boxes: Tensor, sides: Tensor, size: int) -> Tensor:
    shares = boxes.new_empty(len(boxes), size, size)
    given = (masks, crops.contiguous(), boxes.contiguous(), sides.contiguous())
    _pool_masks[len(boxes), size](*given, shares, size, power_of_two(size), _MASK_SAMPLES)
    return shares
