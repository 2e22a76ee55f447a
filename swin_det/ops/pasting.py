"""Lay a mask head's small masks over their boxes, as a product with two matrices."""

from math import ceil, floor

import torch
from torch import Tensor


def paste_weights(starts: Tensor, ends: Tensor, pixels: Tensor, cells: int) -> Tensor:
    """Bilinear weights [N, pixels, cells] along one axis, for boxes from `starts` to `ends` [N]."""
    sides = (ends - starts).clamp(min=1e-6)
    places = (pixels.float()[None] + 0.5 - starts[:, None]) / sides[:, None] * cells - 0.5
    cell = torch.arange(cells, device=places.device).float()
    return (1 - (places[:, :, None] - cell).abs()).clamp(min=0)


def paste_in_box(mask: Tensor, box: Tensor, size: tuple[int, int]) -> tuple[Tensor, int, int]:
    """A mask [h, w] over the pixels that its box [4] touches, with their left and their top."""
    if not box.isfinite().all():
        return mask.new_zeros(0, 0), 0, 0
    corner, weights = [], []
    for axis, side in enumerate(reversed(size)):
        start, end = box[axis : axis + 1], box[axis + 2 : axis + 3]
        corner.append(first := min(max(floor(start) - 1, 0), side))
        pixels = torch.arange(first, max(min(ceil(end) + 1, side), first), device=box.device)
        weights.append(paste_weights(start, end, pixels, mask.shape[1 - axis])[0])
    with torch.autocast(box.device.type, enabled=False):
        return weights[1] @ mask @ weights[0].T, corner[0], corner[1]
