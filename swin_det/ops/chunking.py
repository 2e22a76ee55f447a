"""Apply a function to a map one chunk of windows at a time."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from swin_det.ops.windows import Chunk


def map_chunks(
    function: Callable[[Tensor, Chunk], Tensor], maps: Tensor, chunks: Sequence[Chunk]
) -> Tensor:
    """[B, H, W, C] to [B, H, W, C'], where `function` takes a chunk's tokens [T, C] to [T, C']."""
    tokens = maps.flatten(0, 2)
    if torch.is_grad_enabled():
        results = map(function, _Gather.apply(chunks, tokens), chunks)
        joined = _Scatter.apply(chunks, *results)
    else:  # lazily, so that one chunk is alive at a time
        joined = scatter(chunks, map(function, gather(chunks, tokens), chunks))
    return joined.unflatten(0, maps.shape[:3])


def gather(chunks: Sequence[Chunk], tokens: Tensor) -> Iterable[Tensor]:
    return (tokens.index_select(0, chunk.tokens) for chunk in chunks)


def scatter(chunks: Sequence[Chunk], parts: Iterable[Tensor]) -> Tensor:
    joined = None
    for chunk, part in zip(chunks, parts, strict=True):
        if joined is None:
            joined = part.new_empty(sum(len(chunk.tokens) for chunk in chunks), part.shape[1])
        joined.index_copy_(0, chunk.tokens, part)
    assert joined is not None
    return joined


# Each token is in one chunk, so these two are each other's backward. Autograd's own would
# allocate and add a whole map of zeros for every chunk.
class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunks: Sequence[Chunk], tokens: Tensor) -> tuple[Tensor, ...]:
        ctx.chunks = chunks
        return tuple(gather(chunks, tokens))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, scatter(ctx.chunks, grads)


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunks: Sequence[Chunk], *parts: Tensor) -> Tensor:
        ctx.chunks = chunks
        return scatter(chunks, parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gather(ctx.chunks, grad)
