"""Lay a mask head's small masks over their boxes, as a product with two matrices."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from swin_det.data.geometry.cropped_mask import CroppedMask

_MASKS_AT_ONCE = 16


def paste_weights(starts: Any, ends: Any, pixels: Any, cells: Any) -> Any:
    """Return bilinear weights [N, P, C] along one axis, for boxes from `starts` to `ends` [N].

    `pixels` [N or 1, P] and `cells` [C] are the numbers of the image's pixels and of a mask's
    cells. All are fp32, and either tensors or arrays.
    """
    sides = (ends - starts).clip(min=1e-6)
    places = (pixels + 0.5 - starts[:, None]) / sides[:, None] * cells.shape[0] - 0.5
    return (1 - abs(places[:, :, None] - cells)).clip(min=0)


def masks_in_boxes(
    masks: np.ndarray, boxes: np.ndarray, size: tuple[int, int], threshold: float
) -> Iterator[CroppedMask]:
    """Paste masks [N, h, w] into an image of this height and width, within their boxes [N, 4]."""
    is_finite = np.isfinite(boxes).all(1, keepdims=True)
    boxes = np.where(is_finite, boxes, np.float32(-9))  # off the image, so that its mask is empty
    for first in range(0, len(boxes), _MASKS_AT_ONCE):
        some = slice(first, first + _MASKS_AT_ONCE)
        across = _along(boxes[some, 0], boxes[some, 2], size[1], masks.shape[2])
        down = _along(boxes[some, 1], boxes[some, 3], size[0], masks.shape[1])
        for mask, (left, columns), (top, rows) in zip(masks[some], across, down, strict=True):
            yield CroppedMask.of(rows @ mask @ columns.T >= threshold, left, top)


def _along(
    starts: np.ndarray, ends: np.ndarray, side: int, cells: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the first pixel that each box touches, and the weights [pixels, cells] from there."""
    firsts = (np.floor(starts) - 1).clip(0, side).astype(int)
    counts = ((np.ceil(ends) + 1).clip(0, side).astype(int) - firsts).clip(min=0)
    offsets = counts.cumsum() - counts
    # Each pixel of each box is a row of its own, so that one call serves all boxes.
    pixels = (np.arange(counts.sum()) + (firsts - offsets).repeat(counts)).astype(np.float32)
    numbers = np.arange(cells, dtype=np.float32)
    weights = paste_weights(starts.repeat(counts), ends.repeat(counts), pixels[:, None], numbers)
    for first, offset, count in zip(
        firsts.tolist(), offsets.tolist(), counts.tolist(), strict=True
    ):
        yield first, weights[offset : offset + count, 0]
