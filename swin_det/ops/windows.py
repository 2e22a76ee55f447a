"""Where the tokens of a map go when it is padded, shifted and cut into windows."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import groupby
from math import ceil
from typing import Any, List, NamedTuple  # noqa: UP035

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]  # along the height, along the width
Ints = List[int]  # noqa: UP006 (for custom ops: torch 2.6 infers no schema from `list[int]`)

# What the official model adds to the logit of two tokens that only the roll brought together.
MASKED_LOGIT = -100.0

# A chunk's activations should stay in a CPU's cache, yet repay the reading of the weights.
_CPU_CHUNK_TOKENS = 4400
# Narrower maps take up to four times the tokens. In training, where each chunk costs a sum into
# every weight's gradient, this width counts double.
_FULL_WIDTH = 192
_GPU_CHUNK_TOKENS = 2**16  # enough to fill a GPU; in inference, this bounds the temporaries
_REAL_TENSORS = (Tensor, torch.nn.Parameter)  # and not the fake ones of a compiler
GPU_MAX_WINDOWS = 65_535  # the largest batch that every SDPA kernel takes


def pad_amount(side: int, step: int) -> int:
    """Compilers simplify this form better than a modulo."""
    return (side + step - 1) // step * step - side


def table_rows(window: Pair, device: torch.device) -> Tensor:
    """The bias table's row for each query-key pair: [N·N]."""
    height, width = window
    token = torch.arange(height * width, device=device)
    # A table row is linear in (dy, dx), so it is the difference of two per-token codes.
    code = token // width * (2 * width - 1) + token % width
    return (code[:, None] - code[None, :] + code[-1]).flatten()


def kept_on_device(build: Callable[..., Any], maps: Tensor, *arguments: Any) -> Any:
    """Return `build(*arguments, maps.device)`, from a cache unless a graph is being recorded."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(maps) not in _REAL_TENSORS:
        return build(*arguments, maps.device)
    if maps.is_cuda and torch.cuda.is_current_stream_capturing():
        return build(*arguments, maps.device)
    return _built(build, *arguments, maps.device)


@lru_cache(maxsize=64)
def _built(build: Callable[..., Any], *arguments: Any) -> Any:
    with torch.inference_mode(False):  # its tensors could not serve a later training step
        return build(*arguments)


def relative_position_bias(table: Tensor, window: Pair) -> Tensor:
    """Spread a table [(2Wh-1)(2Ww-1), heads] over all query-key pairs: [heads, N, N]."""
    pairs = table.t().index_select(1, kept_on_device(table_rows, table, tuple(window)))
    return pairs.unflatten(1, (window[0] * window[1], -1))


def partition(maps: Tensor, window: Pair) -> Tensor:
    """[B, H, W, C] to [B, windows, N, C]. The window must divide the sides."""
    tiles = maps.unflatten(2, (-1, window[1])).unflatten(1, (-1, window[0]))
    return tiles.transpose(2, 3).flatten(3, 4).flatten(1, 2)


class Run(NamedTuple):
    """Consecutive windows of a chunk that share one shift mask."""

    windows: slice
    mask: Tensor | None  # [N, N], to add to the logits


class Chunk(NamedTuple):
    """Some whole windows. Pad, roll and partition come down to reading these tokens in order.

    A token is a row of the flattened maps [B·H·W]. A slot is a place in the chunk's windows,
    which holds a token or padding. The three slot indices are None where there is no padding.
    """

    tokens: Tensor  # [T]
    runs: tuple[Run, ...]
    row_of_slot: Tensor | None = None  # [windows·N], into `tokens`; any row for padding
    token_slots: Tensor | None = None  # [T]
    padding_slots: Tensor | None = None  # [windows·N - T]


def window_chunks(
    maps: Tensor, window: Sequence[int], shift: Sequence[int], cached: bool = True
) -> tuple[Chunk, ...]:
    """Cover maps [B, H, W, C] with chunks of a size that suits their device. A CUDA graph must not
    leave its tensors in the cache, so an op that may be recorded passes `cached=False`."""
    factor = min(max(_FULL_WIDTH * (1 + torch.is_grad_enabled()) // max(maps.shape[3], 1), 1), 4)
    tokens = _CPU_CHUNK_TOKENS * factor if maps.is_cpu else _GPU_CHUNK_TOKENS
    max_windows = ceil(tokens / (window[0] * window[1]))
    if not maps.is_cpu and torch.is_grad_enabled():  # all is stored for backward anyway
        max_windows = GPU_MAX_WINDOWS
    is_recorded = maps.is_cuda and torch.cuda.is_current_stream_capturing()
    build = _cached_chunks if maps.is_cpu or (cached and not is_recorded) else _chunks
    rows, columns, down, across = *window, *shift
    max_windows = min(max_windows, GPU_MAX_WINDOWS)
    return build(maps.shape[:3], (rows, columns), (down, across), max_windows, maps.device)


def _chunks(
    shape: torch.Size, window: Pair, shift: Pair, max_windows: int, device: torch.device
) -> tuple[Chunk, ...]:
    """The indices are made on their device. The host works out their counts by itself, so that
    neither waits for the other."""
    # Tensors made under inference mode could not serve a later training step.
    with torch.inference_mode(False):
        tokens = torch.arange(shape.numel(), device=device).view(shape)
        margins = (0, pad_amount(shape[2], window[1]), 0, pad_amount(shape[1], window[0]))
        rolled = F.pad(tokens, margins, value=-1).roll((-shift[0], -shift[1]), dims=(1, 2))
        slots = partition(rolled[..., None], window).reshape(-1, window[0] * window[1])
        order, edges, filled = _sorted_windows(shape, window, shift, torch.device("cpu"))
        if device.type != "cpu":
            order = _sorted_windows(shape, window, shift, device)[0]
        masks = [None, *(shift_mask(window, shift, edge, device) for edge in (1, 2, 3))]
        count = ceil(len(order) / max_windows)  # equal chunks leave no inefficient remainder
        parts = zip(slots[order].chunk(count), edges.chunk(count), filled.chunk(count), strict=True)
        return tuple(_chunk(s.flatten(), e.tolist(), int(f.sum()), masks) for s, e, f in parts)


# Only indices are cached, never weights. One input size needs two entries a stage.
_cached_chunks = lru_cache(maxsize=32)(_chunks)


def _sorted_windows(
    shape: torch.Size, window: Pair, shift: Pair, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Their order, and in that order each one's edge and number of tokens. Sorted, most chunks have
    neither padding nor a mask."""
    filled, wraps = [], []
    for side, size, by in zip(shape[1:], window, shift, strict=True):
        padded = side + pad_amount(side, size)
        places = torch.arange(padded, device=device)
        filled.append(((places + by) % padded < side).view(-1, size).sum(1))
        wraps.append((places[::size] == padded - size) * int(by > 0))
    # Only the last row (2) and the last column (1) of windows hold tokens that wrapped round.
    edges = (2 * wraps[0][:, None] + wraps[1]).flatten().repeat(shape[0])
    counts = (filled[0][:, None] * filled[1]).flatten().repeat(shape[0])
    order = (2 * edges + (counts < window[0] * window[1])).argsort(stable=True)
    return order, edges[order], counts[order]


def _chunk(slots: Tensor, edges: list[int], tokens: int, masks: list[Tensor | None]) -> Chunk:
    runs, start = [], 0
    for edge, members in groupby(edges):
        runs.append(Run(slice(start, start := start + len(list(members))), masks[edge]))
    if tokens == len(slots):
        return Chunk(slots, tuple(runs))
    is_padding = slots < 0
    tokens_first = is_padding.byte().argsort(stable=True)
    row_of_slot = ((~is_padding).cumsum(0) - 1).clamp(min=0)
    token_slots, padding_slots = tokens_first[:tokens], tokens_first[tokens:]
    return Chunk(slots[token_slots], tuple(runs), row_of_slot, token_slots, padding_slots)


def shift_mask(window: Pair, shift: Pair, edge: int, device: torch.device) -> Tensor:
    """Return [N, N] for a window in the last column (`edge` 1), the last row (2) or both (3)."""
    below = torch.arange(window[0], device=device) >= window[0] - shift[0] * (edge // 2)
    right = torch.arange(window[1], device=device) >= window[1] - shift[1] * (edge % 2)
    region = (2 * below[:, None] + right[None, :]).flatten()  # [N]
    return (region[:, None] != region[None, :]) * MASKED_LOGIT
