"""Cover a large image with overlapping tiles, to predict in or to train on."""

from collections import defaultdict
from itertools import product
from math import ceil
from typing import NamedTuple

import numpy as np

from swin_det.errors import InputError

Tile = tuple[int, int, int, int]  # left, top, right, bottom

_MIN_SIDE = 32
_OVERLAP = 0.25  # of a tile, at least
_EMPTY_RATIO = 0.2  # empty crops in an epoch, for each one with objects


class Crop(NamedTuple):
    """One sample of an epoch: any of these tiles, moved by up to `jitter` along each axis."""

    tiles: list[Tile]
    jitter: int
    objects: list[int]  # those that it may then show


def check_side(side: int) -> None:
    if side < _MIN_SIDE:
        raise InputError(f"A tile's side is {_MIN_SIDE} pixels or more, not {side}.")


def cover(height: int, width: int, side: int) -> list[Tile]:
    """Return the tiles, row by row."""
    columns, rows = _starts(width, side).tolist(), _starts(height, side).tolist()
    return [(x, y, min(x + side, width), min(y + side, height)) for y in rows for x in columns]


def _starts(length: int, side: int) -> np.ndarray:
    spare = max(length - side, 0)
    count = ceil(spare / (side * (1 - _OVERLAP))) + 1
    return np.linspace(0, spare, count).round().astype(int)


def training_crops(height: int, width: int, boxes: np.ndarray, side: int) -> list[Crop]:
    """Return every tile that has objects, and a few crops that draw from the empty ones. `boxes` is
    [N, 4]: left, top, right, bottom."""
    jitter, crops, empty = int(side * _OVERLAP), [], []
    within, near = (_boxes_by_tile(height, width, boxes, side, margin) for margin in (0, jitter))
    for number, tile in enumerate(cover(height, width, side)):
        if number in within:
            crops.append(Crop([tile], jitter, near[number]))
        else:
            empty.append(tile)
    count = min(max(ceil(_EMPTY_RATIO * len(crops)), 1), len(empty))
    return crops + [Crop(empty[start::count], 0, []) for start in range(count)]


def _boxes_by_tile(
    height: int, width: int, boxes: np.ndarray, side: int, margin: int
) -> dict[int, list[int]]:
    """Return, by each tile's number in `cover`, the boxes that are less than `margin` from it."""
    spans = []
    for axis, length in enumerate((width, height)):
        starts = _starts(length, side)
        first = np.minimum(starts + side, length).searchsorted(boxes[:, axis] - margin, "right")
        beyond = starts.searchsorted(boxes[:, axis + 2] + margin)
        spans.append(map(range, first.tolist(), beyond.tolist()))
    across, by_tile = len(_starts(width, side)), defaultdict(list)
    for number, (columns, rows) in enumerate(zip(*spans, strict=True)):
        for row, column in product(rows, columns):
            by_tile[row * across + column].append(number)
    return by_tile
