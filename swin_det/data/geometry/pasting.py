"""Lay a mask head's small masks over their boxes, as a product with two matrices."""

from collections.abc import Iterator
from math import ceil, floor
from typing import Any

import numpy as np

from swin_det.data.geometry.cropped_mask import CroppedMask


def paste_weights(starts: Any, ends: Any, pixels: Any, cells: Any) -> Any:
    """Return bilinear weights [N, P, C] along one axis, for boxes from `starts` to `ends` [N].

    `pixels` [P] and `cells` [C] are the numbers of the image's pixels and of a mask's cells. All
    are fp32, and either tensors or arrays.
    """
    sides = (ends - starts).clip(min=1e-6)
    places = (pixels[None] + 0.5 - starts[:, None]) / sides[:, None] * cells.shape[0] - 0.5
    return (1 - abs(places[:, :, None] - cells)).clip(min=0)


def masks_in_boxes(
    masks: np.ndarray, boxes: np.ndarray, size: tuple[int, int], threshold: float
) -> Iterator[CroppedMask]:
    """Paste masks [N, h, w] into an image of this height and width, within their boxes [N, 4]."""
    for mask, box in zip(masks, boxes, strict=True):
        if not np.isfinite(box).all():
            yield CroppedMask.of(np.zeros((0, 0), bool))
            continue
        left, across = _along(box[0:1], box[2:3], size[1], mask.shape[1])
        top, down = _along(box[1:2], box[3:4], size[0], mask.shape[0])
        yield CroppedMask.of(down @ mask @ across.T >= threshold, left, top)


def _along(start: np.ndarray, end: np.ndarray, side: int, cells: int) -> tuple[int, np.ndarray]:
    """Return the first pixel that a box touches, and the weights [pixels, cells] from there on."""
    first = min(max(floor(start[0]) - 1, 0), side)
    pixels = np.arange(first, max(min(ceil(end[0]) + 1, side), first), dtype=np.float32)
    return first, paste_weights(start, end, pixels, np.arange(cells, dtype=np.float32))[0]
