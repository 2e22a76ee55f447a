"""Multi-scale deformable attention: a kernel where Triton runs, and else weighted sums of rows.

A sample is bilinear, so it is four rows with a weight each, and `embedding_bag` sums them without
storing any. Each map gets a border of zeros, which stands for every point outside it.
"""

import warnings
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.first_order import first_order_only
from swin_det.ops.kernels import with_kernel
from swin_det.ops.uploads import upload
from swin_det.ops.windows import Pair

_CPU_CHUNK_SAMPLES = 2**17  # their temporaries stay in cache
_GPU_CHUNK_SAMPLES = 2**23


def deformable_attention(
    value: Tensor, sizes: Tensor | Sequence[Sequence[int]], locations: Tensor, weights: Tensor
) -> Tensor:
    """Sample each head's maps at each query's points, and sum the samples by their weights.

    Args:
        value: [B, pixels of all levels, heads, D].
        sizes: Each level's height and width [levels, 2], on the host or the device.
        locations: [B, Q, heads, levels, points, 2]: x and y, from 0 to 1 across a map.
        weights: [B, Q, heads, levels, points].

    Returns:
        [B, Q, heads·D], summed in fp32 at least, and returned in the dtype of `value`.
    """
    return _Attention.apply(value, upload(sizes, value.device), locations, weights)


class _Table:
    """The value maps as rows of D channels, head by head and line by line.

    One zero follows each line, and serves as the left border of the next one. A level has a line of
    zeros above it and two below.
    """

    def __init__(self, value: Tensor, sizes: Sequence[Pair], points: int) -> None:
        self.sizes, (self.batch, _, self.heads, self.width) = sizes, value.shape
        self.dtype = torch.promote_types(value.dtype, torch.float32)
        lengths = ((h + 3) * (w + 1) + 2 for h, w in sizes)
        *self._starts, self._per_head = accumulate(lengths, initial=0)
        self.count = self.batch * self.heads * self._per_head
        self.index_type = torch.int32 if self.count < 2**31 else torch.int64

        def by_sample(values: list[Any], dtype: torch.dtype) -> Tensor:
            """[levels, ...] to [heads·levels·points·...], the layout of one query's samples."""
            each = torch.tensor(values, dtype=dtype).repeat_interleave(points, 0)
            return each.flatten().repeat(self.heads).to(value.device)

        self.sides = by_sample([[w, h] for h, w in sizes], self.dtype)
        self.line_lengths = by_sample([w + 1 for _, w in sizes], self.index_type)
        origins = [start + w + 2 for start, (_, w) in zip(self._starts, sizes, strict=True)]
        heads = torch.arange(self.batch * self.heads, dtype=self.index_type, device=value.device)
        firsts = (heads * self._per_head).repeat_interleave(len(sizes) * points)
        # [B, heads·levels·points]: the row of each map's first pixel
        self.origins = firsts.view(self.batch, -1) + by_sample(origins, self.index_type)

    def rows_of(self, value: Tensor) -> Tensor:
        rows = value.new_zeros(self.count, self.width, dtype=self.dtype)
        for maps, level in zip(self._maps_in(rows), self._levels_in(value), strict=True):
            maps.copy_(level)
        return rows

    def value_of(self, rows: Tensor, rows_a_line_up: Tensor) -> Tensor:
        """Return the sum of two tables, of which the second has each pixel a line too high."""
        value = rows.new_empty(
            self.batch, sum(h * w for h, w in self.sizes), self.heads, self.width
        )
        parts = self._maps_in(rows), self._maps_in(rows_a_line_up, 0), self._levels_in(value)
        for one, other, level in zip(*parts, strict=True):
            torch.add(one, other, out=level)
        return value

    def _maps_in(self, rows: Tensor, first_line: int = 1) -> Iterator[Tensor]:
        """Yield a view [B, h, w, heads, D] of each level, without its border."""
        by_head = rows.view(self.batch, self.heads, self._per_head, self.width)
        for start, (h, w) in zip(self._starts, self.sizes, strict=True):
            lines = by_head.narrow(2, start + first_line * (w + 1) + 1, h * (w + 1))
            yield lines.unflatten(2, (h, w + 1))[:, :, :, :w].permute(0, 2, 3, 1, 4)

    def _levels_in(self, value: Tensor) -> Iterator[Tensor]:
        levels = value.split([h * w for h, w in self.sizes], 1)
        return (level.unflatten(1, size) for level, size in zip(levels, self.sizes, strict=True))


class _Samples(NamedTuple):
    """Some queries' samples, each [B, queries, heads·levels·points]."""

    upper: Tensor  # the row of the pixel above and to the left; the next row is to its right
    lower: Tensor  # the row of the pixel below that
    right: Tensor  # how far the sample lies towards the right pixels, from 0 to 1
    down: Tensor
    places: Tensor  # x and y in pixels, interleaved, before they are clamped

    @classmethod
    def at(cls, locations: Tensor, table: _Table) -> "_Samples":
        # These are `grid_sample`'s steps. At a pixel's centre, its rounding decides which side's
        # slope is the gradient, and an untrained layer samples just there.
        grid = (locations.flatten(2) * 2).sub_(1).to(table.dtype)
        places = torch.addcmul(grid.new_full((), -0.5), grid.add_(1), table.sides / 2)
        clamped = places.clamp_min(-1).clamp_max_(table.sides)
        x, y = clamped[..., 0::2].contiguous(), clamped[..., 1::2].contiguous()
        left, top = x.floor().nan_to_num_(), y.floor().nan_to_num_()
        upper = top.to(table.index_type).mul_(table.line_lengths)
        upper.add_(left.to(table.index_type)).add_(table.origins[:, None])
        return cls(upper, upper + table.line_lengths, x.sub_(left), y.sub_(top), places)

    def corner_weights(self, weights: Tensor) -> tuple[Tensor, ...]:
        """Return those of the upper left, upper right, lower left and lower right pixels."""
        lower = weights * self.down
        upper = weights - lower
        upper_right, lower_right = upper * self.right, lower * self.right
        return upper.sub_(upper_right), upper_right, lower.sub_(lower_right), lower_right

    def steepness(self, table: _Table) -> Tensor:
        """Return how fast each place moves with its location: 0 where it is clamped."""
        return table.sides * ((self.places >= -1) & (self.places < table.sides))

    def corners(self, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return each corner's indices, in that order, with the rows that they index."""
        return [(line, rows[step:]) for line in (self.upper, self.lower) for step in (0, 1)]


def _chunks(weights: Tensor) -> Iterator[slice]:
    samples = _CPU_CHUNK_SAMPLES if weights.is_cpu else _GPU_CHUNK_SAMPLES
    step = max(samples * weights.shape[1] // max(weights.numel(), 1), 1)
    return (slice(start, start + step) for start in range(0, weights.shape[1], step))


def _sums(rows: Tensor, indices: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    indices, weights = indices.flatten(), weights.flatten()
    return F.embedding_bag(indices, rows, starts, mode="sum", per_sample_weights=weights)


def _bag_starts(indices: Tensor, heads: int) -> Tensor:
    """Each head of each query is one sum."""
    step = indices.shape[2] // heads
    return torch.arange(0, indices.numel(), step, dtype=indices.dtype, device=indices.device)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        function: Any = attend
        return (function.__wrapped__ if inputs[0].dtype == torch.float64 else function)(*inputs)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        function: Any = attend_gradients
        # The kernel adds in fp32, and in any order.
        if grad.dtype == torch.float64 or torch.are_deterministic_algorithms_enabled():
            function = function.__wrapped__
        grad_value, *others = function(grad, *ctx.saved_tensors)
        return grad_value, None, *others


@with_kernel
def attend(value: Tensor, sizes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """Compute `deformable_attention`, outside autograd."""
    table = _Table(value, sizes.tolist(), points=weights.shape[4])
    rows = table.rows_of(value)
    output = rows.new_empty(*weights.shape[:2], table.heads * table.width)
    for queries in _chunks(weights):
        samples = _Samples.at(locations[:, queries], table)
        shares = samples.corner_weights(weights[:, queries].flatten(2).to(table.dtype))
        starts, target = _bag_starts(samples.upper, table.heads), output[:, queries]
        first, second, third, fourth = (
            _sums(source, indices, starts, share).view_as(target)
            for (indices, source), share in zip(samples.corners(rows), shares, strict=True)
        )
        torch.add(first.add_(second).add_(third), fourth, out=target)
    return output.to(value.dtype)


@with_kernel
def attend_gradients(
    grad: Tensor, value: Tensor, sizes: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the value, the locations and the weights, in fp32 at least."""
    table = _Table(value, sizes.tolist(), points=weights.shape[4])
    rows, grad = table.rows_of(value), grad.to(table.dtype)
    grad_locations = rows.new_empty(locations.shape)
    grad_weights = rows.new_empty(weights.shape)
    # [B, Q, heads·levels·points], and that with the four corners' weights
    upper = weights.new_empty(weights.flatten(2).shape, dtype=table.index_type)
    shares = rows.new_empty(*upper.shape, 4)
    for queries in _chunks(weights):
        samples = _Samples.at(locations[:, queries], table)
        own_weights = weights[:, queries].flatten(2).to(table.dtype)
        upper[:, queries] = samples.upper
        shares[:, queries] = torch.stack(samples.corner_weights(own_weights), -1)
        slopes, sampled = _sample_gradients(grad[:, queries], rows, samples, table)
        grad_weights.flatten(2)[:, queries] = sampled
        by_place = torch.stack([each.mul_(own_weights) for each in slopes], -1).flatten(2)
        grad_locations.flatten(2)[:, queries] = by_place.mul_(samples.steepness(table))
    return _value_gradient(grad, upper, shares, table), grad_locations, grad_weights


def _sample_gradients(
    grad: Tensor, rows: Tensor, samples: _Samples, table: _Table
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Return the products of `grad` with each sample's slopes along x and y, and with itself."""
    by_head = grad.reshape(-1, table.width)
    upper_left, upper_right, lower_left, lower_right = (
        _products(by_head, source, indices) for indices, source in samples.corners(rows)
    )
    upper_slope, lower_slope = upper_right.sub_(upper_left), lower_right.sub_(lower_left)
    upper = upper_left.addcmul_(upper_slope, samples.right)
    downwards = lower_left.addcmul_(lower_slope, samples.right).sub_(upper)
    across = upper_slope.lerp_(lower_slope, samples.down)
    return (across, downwards), upper.addcmul_(downwards, samples.down)


def _products(grad: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
    """Return the dot product of each indexed row with its sum's gradient, in [sums, D]."""
    flat, step = indices.flatten(), indices.numel() // len(grad)
    if not grad.is_cpu:
        picked = rows.index_select(0, flat).unflatten(0, (len(grad), step))
        return (picked * grad[:, None]).sum(2).view(indices.shape)
    starts = torch.arange(0, len(flat) + 1, step, dtype=flat.dtype, device=flat.device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        # The CPU's kernel takes each entry by itself, so they may repeat and be in any order.
        shape, zeros = (len(grad), len(rows)), grad.new_zeros(len(flat))
        wanted = torch.sparse_csr_tensor(starts, flat, zeros, shape, check_invariants=False)
        return torch.sparse.sampled_addmm(wanted, grad, rows.t()).values().view(indices.shape)


def _value_gradient(grad: Tensor, upper: Tensor, shares: Tensor, table: _Table) -> Tensor:
    """Sorted by their rows, the samples are weighted sums again, and need no atomic adds."""
    ordered, order = upper.flatten().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(table.count, device=grad.device).to(ordered))
    sums = order // (upper.shape[2] // table.heads)  # the one that each sample is in
    by_head = grad.reshape(-1, table.width)
    upper_left, upper_right, lower_left, lower_right = (
        _sums(by_head, sums, starts, share)
        for share in shares.view(-1, 4).index_select(0, order).t().contiguous()
    )
    upper_left[1:] += upper_right[:-1]
    lower_left[1:] += lower_right[:-1]
    return table.value_of(upper_left, lower_left)
