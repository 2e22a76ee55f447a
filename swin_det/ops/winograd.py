"""3x3 convolution by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

Each 6x6 tile of the input, and each kernel, is transformed into 36 values. There the convolution is
36 matrix products over the channels, and a last transform gives the tile's 4x4 outputs. The first
and the last are weighted sums of a few rows of channels, which `embedding_bag` does in one pass.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from math import ceil
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops import matmul
from swin_det.ops.first_order import first_order_only

_TILE, _SPAN = 4, 6  # the sides of a tile's outputs and of its inputs
_TILES_A_CHUNK = 800  # enough to repay reading the kernels, and few enough for the cache
# Below these, the transforms cost more than they save.
MIN_CHANNELS, _MIN_PIXELS, _MAX_PADDING = 192, 2000, 1.5

# From interpolation at 0, 1, -1, 2, -2 and infinity
_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_TIMES_24 = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))
_KERNEL = tuple(tuple(value / 24 for value in row) for row in _TIMES_24)
_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
_OUTPUT_TRANSPOSED = tuple(zip(*_OUTPUT, strict=True))


def pays_off(maps: Tensor, outputs: int) -> bool:
    batch, inputs, height, width = maps.shape
    covered = ceil(height / _TILE) * ceil(width / _TILE) * _TILE**2
    is_large = min(inputs, outputs) >= MIN_CHANNELS and batch * height * width >= _MIN_PIXELS
    return is_large and covered <= _MAX_PADDING * height * width


def conv2d(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d(maps, weight, bias, padding=1)` for fp32 on a CPU. The result is channels-last."""
    return _Convolution.apply(maps, weight, bias)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        maps = maps.contiguous(memory_format=torch.channels_last)
        ctx.save_for_backward(maps, weight)
        return convolve(maps, weight, bias)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        maps, weight = ctx.saved_tensors
        return gradients(grad, maps, weight, ctx.needs_input_grad)


def gradients(
    grad: Tensor, maps: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Return those that are wanted of the gradients of the maps, the weight and the bias."""
    grad = grad.contiguous(memory_format=torch.channels_last)
    return (
        convolve(grad, weight.flip(2, 3).transpose(0, 1), None) if wanted[0] else None,
        _weight_gradient(maps, grad) if wanted[1] else None,
        _pixels(grad).sum(0) if wanted[2] else None,
    )


def convolve(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`conv2d` for channels-last maps, with autograd off."""
    outputs, inputs = weight.shape[:2]
    kernels = (_transform(_KERNEL) @ weight.reshape(-1, 9).t()).view(-1, outputs, inputs)
    shape = (len(maps), outputs, *maps.shape[2:])
    result = torch.empty(
        shape, dtype=maps.dtype, device=maps.device, memory_format=torch.channels_last
    )
    for chunk in _chunks(maps):
        products = matmul.grouped_linear(_by_tile(maps, chunk, _INPUT, margin=1), kernels)
        if bias is not None:
            products[:, _SPAN + 1] += bias  # the value that every output of a tile adds once
        _from_tiles(products, chunk, result)
    return result


def _weight_gradient(maps: Tensor, grad: Tensor) -> Tensor:
    sums = maps.new_zeros(_SPAN**2, grad.shape[1], maps.shape[1])
    for chunk in _chunks(maps):
        grad_tiles = _by_value(grad, chunk, _OUTPUT_TRANSPOSED, margin=0)
        matmul.add_weight_gradients(sums, grad_tiles, _by_value(maps, chunk, _INPUT, margin=1))
    return (sums.flatten(1).t() @ _transform(_KERNEL)).view(*sums.shape[1:], 3, 3)


class _Chunk(NamedTuple):
    """Some whole rows of tiles. They may lie in several images."""

    images: Tensor  # [rows]
    tops: Tensor  # [rows]: the first output line of each
    lines: Tensor  # of the rows · 4 output lines, those within their image
    pixels: slice  # of the flattened maps


def _chunks(maps: Tensor) -> Iterator[_Chunk]:
    batch, _, height, width = maps.shape
    down, across = ceil(height / _TILE), ceil(width / _TILE)
    first = 0
    for rows in torch.arange(batch * down, device="cpu").chunk(
        ceil(batch * down * across / _TILES_A_CHUNK)
    ):
        tops = rows % down * _TILE
        lines = (
            (tops[:, None] + torch.arange(_TILE, device="cpu") < height).flatten().nonzero()[:, 0]
        )
        yield _Chunk(rows // down, tops, lines, slice(first, first := first + len(lines) * width))


def _taps(maps: Tensor, chunk: _Chunk, matrix: Any, margin: int) -> tuple[Tensor, Tensor]:
    """Return the pixel and the weight of each entry of each tile's transform: [tiles, entries].
    Pixels beyond the map get the weight 0, which pads it without a copy."""
    (height, width), (down, across, weights, _) = maps.shape[2:], _sparse_transform(matrix)
    ys = (chunk.tops[:, None] + down - margin)[:, None]  # [rows, 1, entries]
    lefts = torch.arange(0, width, _TILE, device="cpu")
    xs = lefts[:, None] + across - margin  # [columns, entries]
    lines = chunk.images[:, None, None] * height + ys.clamp(0, height - 1)
    sources = (lines * width).int() + xs.clamp(0, width - 1).int()  # [rows, columns, entries]
    weights = weights * ((ys >= 0) & (ys < height)) * ((xs >= 0) & (xs < width)).float()
    return sources.flatten(0, 1), weights.flatten(0, 1)


def _sums(rows: Tensor, sources: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Return the weighted sums of `rows[sources]`, in runs of these lengths."""
    starts, weights = counts.cumsum(0, dtype=torch.int32) - counts, weights.flatten()
    rows, sources = rows.detach(), sources.flatten()
    return F.embedding_bag(sources, rows, starts, mode="sum", per_sample_weights=weights)


def _by_tile(maps: Tensor, chunk: _Chunk, matrix: Any, margin: int) -> Tensor:
    """Transform tile after tile, so that each one's pixels stay in cache: [tiles, 36, C]."""
    sources, weights = _taps(maps, chunk, matrix, margin)
    counts = _sparse_transform(matrix)[3].repeat(len(sources))
    return _sums(_pixels(maps), sources, weights, counts).unflatten(0, (-1, _SPAN**2))


def _by_value(maps: Tensor, chunk: _Chunk, matrix: Any, margin: int) -> Tensor:
    """Transform into [36, tiles, C]. oneDNN needs that layout for a product along the tiles."""
    if not matmul.is_mkl_slow():
        return _by_tile(maps, chunk, matrix, margin).transpose(0, 1)
    taps, counts = _taps(maps, chunk, matrix, margin), _sparse_transform(matrix)[3]
    sources, weights = (
        torch.cat([part.flatten() for part in each.split(counts.tolist(), 1)]) for each in taps
    )
    sums = _sums(_pixels(maps), sources, weights, counts.repeat_interleave(len(taps[0])))
    return sums.unflatten(0, (_SPAN**2, -1))


def _from_tiles(products: Tensor, chunk: _Chunk, result: Tensor) -> None:
    """From [tiles, 36, C], fill the chunk's pixels of the result."""
    (tiles, _, channels), width = products.shape, result.shape[3]
    down, across, weights, counts = _sparse_transform(_OUTPUT)
    numbers, values = torch.arange(tiles, device="cpu")[:, None], down * _SPAN + across
    if products.is_contiguous():
        rows, taps = products.view(-1, channels), numbers * _SPAN**2 + values
    else:
        rows, taps = products.transpose(0, 1).reshape(-1, channels), values * tiles + numbers
    outputs = _sums(rows, taps.int(), weights.repeat(tiles), counts.repeat(tiles))  # [tiles·16, C]
    lines, columns = chunk.lines[:, None], torch.arange(width, device="cpu")
    ys = lines // _TILE * ceil(width / _TILE) * _TILE**2 + lines % _TILE * _TILE
    sources = ys + (columns // _TILE * _TILE**2 + columns % _TILE)
    torch.index_select(outputs, 0, sources.flatten(), out=_pixels(result)[chunk.pixels])


def _pixels(maps: Tensor) -> Tensor:
    """View channels-last maps as [B·H·W, C]."""
    return maps.permute(0, 2, 3, 1).view(-1, maps.shape[1])


@cache
def _transform(matrix: Any) -> Tensor:
    """A matrix that acts along one axis, to the one that acts on a whole flattened tile."""
    along_one = torch.tensor(matrix, dtype=torch.float64, device="cpu")
    return torch.kron(along_one, along_one).float()


@cache
def _sparse_transform(matrix: Any) -> tuple[Tensor, ...]:
    """Return each y, x and value of its entries that are not 0, and how many each row has."""
    rows, columns = _transform(matrix).nonzero(as_tuple=True)
    side = len(matrix[0])
    return columns // side, columns % side, _transform(matrix)[rows, columns], rows.bincount().int()
