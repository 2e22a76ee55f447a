"""Shifted window attention, step by step as in the paper. The other back ends must equal it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.windows import MASKED_LOGIT, Pair, relative_position_bias


def window_attention(
    qkv: Tensor,
    qkv_bias: Tensor | None,
    bias_table: Tensor,
    window: Pair,
    shift: Pair,
    scale: float,
    dropout: float,
) -> Tensor:
    """Attend within windows: qkv [B, H, W, 3C] to [B, H, W, C].

    The official model pads with zeros before its qkv layer and does not mask the padding,
    so a padding token is `qkv_bias` [3C]. `bias_table` is [(2Wh-1)(2Ww-1), heads].
    """
    batch, height, width, channels = qkv.shape
    padded_size = (height + -height % window[0], width + -width % window[1])
    padded = qkv.new_zeros(batch, *padded_size, channels)
    if qkv_bias is not None:
        padded[:] = qkv_bias
    padded[:, :height, :width] = qkv

    rolled = padded.roll((-shift[0], -shift[1]), dims=(1, 2))
    windows = _partition(rolled, window)  # [B, windows, N, 3C]
    heads = bias_table.shape[1]
    # Each [B, windows, heads, N, C / heads]
    query, key, value = windows.unflatten(-1, (3, heads, -1)).permute(3, 0, 1, 4, 2, 5)

    logits = (query * scale) @ key.mT + relative_position_bias(bias_table, window)
    apart = _rolled_together(padded_size, window, shift, qkv.device)  # [windows, N, N]
    logits = logits + apart[:, None].to(logits.dtype) * MASKED_LOGIT
    weights = F.dropout(logits.softmax(dim=-1), dropout)
    attended = (weights @ value).transpose(2, 3).flatten(3)  # [B, windows, N, C]

    return _join(attended, padded_size, window).roll(shift, dims=(1, 2))[:, :height, :width]


def _partition(maps: Tensor, window: Pair) -> Tensor:
    """[B, H, W, C] to [B, windows, N, C]."""
    tiles = maps.unflatten(2, (-1, window[1])).unflatten(1, (-1, window[0]))
    return tiles.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def _join(windows: Tensor, size: Pair, window: Pair) -> Tensor:
    """[B, windows, N, C] to [B, H, W, C]."""
    tiles = windows.unflatten(2, window).unflatten(1, (size[0] // window[0], -1))
    return tiles.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def _rolled_together(size: Pair, window: Pair, shift: Pair, device: torch.device) -> Tensor:
    """The pairs in each window that lay on opposite sides of the map: [windows, N, N]."""
    region = torch.zeros(1, *size, 1, dtype=torch.long, device=device)
    region[:, size[0] - shift[0] :] += 2
    region[:, :, size[1] - shift[1] :] += 1
    labels = _partition(region, window)[0]  # [windows, N, 1]
    return labels != labels.mT
