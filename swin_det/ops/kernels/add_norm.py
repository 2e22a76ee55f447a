"""The kernels of `ops/add_norm.py`. Each program takes ROWS tokens at a time, and sums in fp32."""

from math import ceil
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from swin_det.ops.add_norm import Norm
from swin_det.ops.kernels import power_of_two

_TILE_VALUES = 2048
# Four for each multiprocessor of an H100. Each keeps a partial sum of the weights' gradients.
_BACKWARD_PROGRAMS = 528


@triton.jit
def _standardized(
    values: tl.tensor, present: tl.tensor, eps: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return rows [ROWS, LANES] at mean 0 and variance 1, and their inverse deviations."""
    centred = tl.where(present, values - (tl.sum(values, 1) / C)[:, None], 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred, 1) / C + eps)[:, None]
    return centred * inverse, inverse


@triton.jit(do_not_specialize=["count", "area"])
def _forward(
    tokens: tl.tensor,  # [count, C]
    branch: tl.tensor,  # [count, C], or None
    scale: tl.tensor,  # [count / area], or None
    gain: tl.tensor,
    offset: tl.tensor,
    total: tl.tensor,  # [count, C]
    inputs: tl.tensor,  # [count, C]
    count: tl.tensor,
    area: tl.tensor,  # the tokens of one image
    eps: tl.tensor,
    ON_BRANCH: tl.constexpr,
    C: tl.constexpr,
    LANES: tl.constexpr,  # C, rounded up to a power of two
    ROWS: tl.constexpr,
) -> None:
    rows, lanes = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, LANES)
    present = (rows < count)[:, None] & (lanes < C)[None, :]
    places = rows.to(tl.int64)[:, None] * C + lanes[None, :]
    gains = tl.load(gain + lanes, lanes < C, 0.0).to(tl.float32)[None, :]
    offsets = tl.load(offset + lanes, lanes < C, 0.0).to(tl.float32)[None, :]

    values = tl.load(tokens + places, present, 0.0).to(tl.float32)
    if branch is not None:
        added = tl.load(branch + places, present, 0.0).to(tl.float32)
        if ON_BRANCH:
            added, _ = _standardized(added, present, eps, C)
            added = added * gains + offsets
        if scale is not None:
            added *= tl.load(scale + rows // area, rows < count, 0.0)[:, None]
        values += added
        tl.store(total + places, values, present)
    if not ON_BRANCH:
        values, _ = _standardized(values, present, eps, C)
        values = values * gains + offsets
    tl.store(inputs + places, values, present)


@triton.jit
def _load_or_zeros(tensor: tl.tensor, places: tl.tensor, present: tl.tensor) -> tl.tensor:
    if tensor is None:
        values = tl.zeros(places.shape, tl.float32)
    else:
        values = tl.load(tensor + places, present, 0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["count", "area"])
def _backward(
    unnormed: tl.tensor,
    grad_total: tl.tensor,  # or None
    grad_inputs: tl.tensor,  # or None
    scale: tl.tensor,  # or None
    gain: tl.tensor,
    grad_tokens: tl.tensor,
    grad_branch: tl.tensor,  # or None
    sums: tl.tensor,  # [programs, 2, C], fp32: each one's share of the gain's and the offset's
    count: tl.tensor,
    area: tl.tensor,
    eps: tl.tensor,
    ON_BRANCH: tl.constexpr,
    C: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program, lanes = tl.program_id(0), tl.arange(0, LANES)
    gains = tl.load(gain + lanes, lanes < C, 0.0).to(tl.float32)[None, :]
    gain_sum, offset_sum = tl.zeros([ROWS, LANES], tl.float32), tl.zeros([ROWS, LANES], tl.float32)
    for first in range(program * ROWS, count, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)
        present = (rows < count)[:, None] & (lanes < C)[None, :]
        places = rows.to(tl.int64)[:, None] * C + lanes[None, :]
        factors = tl.full([ROWS, 1], 1.0, tl.float32)
        if scale is not None:
            factors = tl.load(scale + rows // area, rows < count, 0.0)[:, None]

        to_tokens = _load_or_zeros(grad_total, places, present)
        to_normed = _load_or_zeros(grad_inputs, places, present)
        if ON_BRANCH:
            to_tokens += to_normed
            to_normed = to_tokens * factors
        unit, inverse = _standardized(_load_or_zeros(unnormed, places, present), present, eps, C)
        gain_sum += to_normed * unit
        offset_sum += to_normed
        to_unit = to_normed * gains
        # What would only move a row's mean or its variance has no effect.
        idle = tl.sum(to_unit, 1)[:, None] + unit * tl.sum(to_unit * unit, 1)[:, None]
        to_unnormed = (to_unit - idle / C) * inverse
        if ON_BRANCH:
            to_branch = to_unnormed
        else:
            to_tokens += to_unnormed
            to_branch = to_tokens * factors

        tl.store(grad_tokens + places, to_tokens, present)
        if grad_branch is not None:
            tl.store(grad_branch + places, to_branch, present)
    tl.store(sums + 2 * program * C + lanes, tl.sum(gain_sum, 0), lanes < C)
    tl.store(sums + (2 * program + 1) * C + lanes, tl.sum(offset_sum, 0), lanes < C)


def _settings(rows: Tensor, scale: Tensor | None, norm: Norm) -> dict[str, Any]:
    count, width = rows.shape
    lanes = power_of_two(width)
    sizes = dict(count=count, area=count if scale is None else count // len(scale), eps=norm.eps)
    tile = dict(C=width, LANES=lanes, ROWS=max(_TILE_VALUES // lanes, 1))
    return sizes | tile | dict(ON_BRANCH=norm.is_on_branch)


def add_norm(
    tokens: Tensor, branch: Tensor | None, scale: Tensor | None, norm: Norm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    settings = _settings(tokens, scale, norm)
    total = tokens if branch is None else torch.empty_like(tokens, dtype=norm.gain.dtype)
    inputs = torch.empty_like(tokens, dtype=dtype)
    grid = (ceil(len(tokens) / settings["ROWS"]),)
    _forward[grid](tokens, branch, scale, norm.gain, norm.offset, total, inputs, **settings)
    return total, inputs


def add_norm_gradients(
    unnormed: Tensor,
    grad_total: Tensor | None,
    grad_inputs: Tensor | None,
    scale: Tensor | None,
    norm: Norm,
    branch_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    settings = _settings(unnormed, scale, norm)
    programs = min(ceil(len(unnormed) / settings["ROWS"]), _BACKWARD_PROGRAMS)
    grad_tokens = torch.empty_like(unnormed, dtype=norm.gain.dtype)
    grad_branch = None if branch_dtype is None else torch.empty_like(unnormed, dtype=branch_dtype)
    sums = unnormed.new_empty(programs, 2, unnormed.shape[1], dtype=torch.float32)
    given = (unnormed, grad_total, grad_inputs, scale, norm.gain)
    _backward[(programs,)](*given, grad_tokens, grad_branch, sums, **settings)
    grad_gain, grad_offset = sums.sum(0)
    return grad_tokens, grad_branch, grad_gain, grad_offset
