"""OpenCV's bilinear resizing of bytes, to the last bit, on any device and with no upload."""

import torch
from torch import Tensor

from swin_det.ops.windows import Pair

_ONE = 2**11  # a weight of 1 in OpenCV's fixed-point arithmetic


def resize_bytes(images: Tensor, size: Pair) -> Tensor:
    """Return uint8 images [B, H, W, C] at another height and width."""
    left, right = (
        images.index_select(2, columns) * weights[:, None]
        for columns, weights in _taps(images.shape[2], size[1], images.device)
    )
    lines = (left + right) >> 4
    upper, lower = (
        (lines.index_select(1, rows) * weights[:, None, None]) >> 16
        for rows, weights in _taps(images.shape[1], size[0], images.device)
    )
    return ((upper + lower + 2) >> 2).byte()


def _taps(before: int, after: int, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Return the old pixel before each new one with its int32 weight, and then the one after it."""
    centres = torch.arange(after, dtype=torch.float64, device=device) + 0.5
    places = (centres * (1 / (after / before)) - 0.5).float()
    first = places.floor()
    share, pixel = places - first, first.long()
    return [
        (pixels.clamp(0, before - 1), (weights * _ONE).round().int())
        for pixels, weights in ((pixel, 1 - share), (pixel + 1, share))
    ]
