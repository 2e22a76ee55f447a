"""Where the tokens of a map go when it is padded, shifted and cut into windows."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

Pair = tuple[int, int]  # along the height, along the width

# What the official model adds to the logit of two tokens that only the roll brought together.
MASKED_LOGIT = -100.0


def relative_position_bias(table: Tensor, window: Pair) -> Tensor:
    """Spread a table [(2Wh-1)(2Ww-1), heads] over all query-key pairs: [heads, N, N]."""
    height, width = window
    token = torch.arange(height * width, device=table.device)
    # A table row is linear in (dy, dx), so it is the difference of two per-token codes.
    code = token // width * (2 * width - 1) + token % width
    rows = code[:, None] - code[None, :] + code[-1]  # [N, N]
    return table.t().index_select(1, rows.flatten()).unflatten(1, rows.shape)


class WindowGroup(NamedTuple):
    """Consecutive windows that share one shift mask."""

    windows: int
    mask: Tensor | None  # [N, N], true where the pair is kept apart


class WindowLayout(NamedTuple):
    """Pad, roll and partition as one gather, and their reverses as another.

    A token is a row of the flattened maps [B·H·W]; a slot is a row of the flattened windows.
    """

    token_of_slot: Tensor  # [windows·N]; a padding slot points at token 0
    slot_of_token: Tensor  # [B·H·W]
    padding_slots: Tensor  # [windows·N - B·H·W]
    groups: tuple[WindowGroup, ...]


# One input needs two layouts a stage, so this holds a few input sizes.
@lru_cache(maxsize=32)
def window_layout(
    batch: int, size: Pair, window: Pair, shift: Pair, device: torch.device
) -> WindowLayout:
    # Tensors made under inference mode could not serve a later training step.
    with torch.inference_mode(False), device:
        height, width = size
        image_start = torch.arange(batch).view(-1, 1, 1, 1, 1) * (height * width)
        tokens, groups = [], []
        for ys, y_wrapped in _runs(height, window[0], shift[0]):
            for xs, x_wrapped in _runs(width, window[1], shift[1]):
                y, x = ys[:, None, :, None], xs[None, :, None, :]
                inside = (y < height) & (x < width)
                # [B, window rows, window columns, Wh, Ww]
                token = torch.where(inside, image_start + y * width + x, -1)
                tokens.append(token.flatten())
                mask = _shift_mask(window, y_wrapped, x_wrapped)
                groups.append(WindowGroup(batch * len(ys) * len(xs), mask))
        token_of_slot = torch.cat(tokens)
        by_token = token_of_slot.argsort(stable=True)  # padding comes first
        padding = len(token_of_slot) - batch * height * width
        return WindowLayout(
            token_of_slot.clamp(min=0), by_token[padding:], by_token[:padding], tuple(groups)
        )


def _runs(length: int, window: int, shift: int) -> list[tuple[Tensor, int]]:
    """Split one axis into runs of windows: their coordinates [windows, window], and how many
    of each window's positions wrapped round. Only the last window of a shifted axis has any."""
    padded = -(-length // window) * window
    coordinates = ((torch.arange(padded) + shift) % padded).view(-1, window)
    if not shift:
        return [(coordinates, 0)]
    runs = [(coordinates[:-1], 0), (coordinates[-1:], shift)]
    return [run for run in runs if len(run[0])]


def _shift_mask(window: Pair, y_wrapped: int, x_wrapped: int) -> Tensor | None:
    if not (y_wrapped or x_wrapped):
        return None
    below = torch.arange(window[0]) >= window[0] - y_wrapped
    right = torch.arange(window[1]) >= window[1] - x_wrapped
    region = (2 * below[:, None] + right[None, :]).flatten()  # [N]
    return region[:, None] != region[None, :]
