"""Window attention as a gather, torch's fused attention, and a gather back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.windows import MASKED_LOGIT, Pair, relative_position_bias, window_layout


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
    batch, height, width, channels = qkv.shape
    layout = window_layout(batch, (height, width), window, shift, qkv.device)
    slots = qkv.reshape(-1, channels).index_select(0, layout.token_of_slot)  # [windows·N, 3C]
    slots[layout.padding_slots] = 0 if qkv_bias is None else qkv_bias.to(slots.dtype)

    heads = bias_table.shape[1]
    windows = slots.view(-1, window[0] * window[1], 3, heads, channels // (3 * heads))
    # The fused CPU kernel takes a 4-D bias only, and broadcasts it over the windows.
    bias = relative_position_bias(bias_table, window)[None].to(slots.dtype)  # [1, heads, N, N]
    attended = []
    counts = [group.windows for group in layout.groups]
    for group, members in zip(layout.groups, windows.split(counts), strict=True):
        query, key, value = members.permute(2, 0, 3, 1, 4)  # each [windows, heads, N, C / heads]
        masked = bias if group.mask is None else torch.where(group.mask, bias + MASKED_LOGIT, bias)
        output = F.scaled_dot_product_attention(query, key, value, masked, dropout, scale=scale)
        attended.append(output.transpose(1, 2).reshape(-1, channels // 3))
    joined = attended[0] if len(attended) == 1 else torch.cat(attended)  # [windows·N, C]
    return joined.index_select(0, layout.slot_of_token).view(batch, height, width, channels // 3)
