"""Shifted window attention, step by step as in the paper. The other back ends must equal it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.windows import MASKED_LOGIT, Pair, pad_amount, partition, relative_position_bias


def unsupported_reason(maps: Tensor, window: Pair, head_width: int, dropout: float) -> None:
    """It supports every input."""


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
    height, width = qkv.shape[1:3]
    margins = (0, 0, 0, pad_amount(width, window[1]), 0, pad_amount(height, window[0]))
    padded = F.pad(qkv, margins)
    padded_size = (padded.shape[1], padded.shape[2])
    if qkv_bias is not None:
        is_padding = F.pad(torch.zeros_like(qkv[:1, :, :, :1]), margins, value=1)
        padded = padded + is_padding * qkv_bias.to(qkv.dtype)

    rolled = padded.roll((-shift[0], -shift[1]), dims=(1, 2))
    windows = partition(rolled, window)  # [B, windows, N, 3C]
    heads = bias_table.shape[1]
    # Each [B, windows, heads, N, C / heads]
    query, key, value = windows.unflatten(-1, (3, heads, -1)).permute(3, 0, 1, 4, 2, 5)

    logits = _products(query * scale, key) + relative_position_bias(bias_table, window)
    apart = _rolled_together(padded_size, window, shift, qkv.device)  # [windows, N, N]
    logits = logits + apart[:, None].to(logits.dtype) * MASKED_LOGIT
    weights = F.dropout(logits.softmax(dim=-1), dropout, training=dropout > 0)
    attended = (weights.to(value.dtype) @ value).transpose(2, 3).flatten(3)  # [B, windows, N, C]

    return _join(attended, padded_size, window).roll(shift, dims=(1, 2))[:, :height, :width]


def _products(query: Tensor, key: Tensor) -> Tensor:
    if query.dtype != torch.float16:
        return query @ key.transpose(3, 4)
    with torch.autocast(query.device.type, enabled=False):  # fp16 ends at 65,504
        return query.float() @ key.float().transpose(3, 4)


def _join(windows: Tensor, size: Pair, window: Pair) -> Tensor:
    """[B, windows, N, C] to [B, H, W, C]."""
    grid, channels = (size[0] // window[0], size[1] // window[1]), windows.shape[3]
    tiles = windows.reshape(-1, *grid, *window, channels)
    return tiles.transpose(2, 3).reshape(-1, *size, channels)


def _rolled_together(size: Pair, window: Pair, shift: Pair, device: torch.device) -> Tensor:
    """The pairs in each window that lay on opposite sides of the map: [windows, N, N]."""
    below, right = (torch.arange(size[i], device=device) >= size[i] - shift[i] for i in (0, 1))
    region = (2 * below.long()[:, None] + right.long())[None, :, :, None]
    labels = partition(region, window)[0]  # [windows, N, 1]
    return labels != labels.transpose(1, 2)  # ONNX has no .mT
