"""Cover a large image with overlapping tiles, to predict in or to train on."""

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
    def starts(length: int) -> list[int]:
        spare = max(length - side, 0)
        count = ceil(spare / (side * (1 - _OVERLAP))) + 1
        return np.linspace(0, spare, count).round().astype(int).tolist()

    corners = [(x, y) for y in starts(height) for x in starts(width)]
    return [(x, y, min(x + side, width), min(y + side, height)) for x, y in corners]


def training_crops(height: int, width: int, boxes: np.ndarray, side: int) -> list[Crop]:
    """Every tile that has objects, and a few crops that draw from the empty ones. `boxes` is
    [N, 4]: left, top, right, bottom."""
    jitter, crops, empty = int(side * _OVERLAP), [], []
    for tile in cover(height, width, side):
        gaps = np.maximum(boxes[:, :2] - tile[2:], tile[:2] - boxes[:, 2:]).max(1)
        if (gaps < 0).any():
            crops.append(Crop([tile], jitter, np.flatnonzero(gaps < jitter).tolist()))
        else:
            empty.append(tile)
    count = min(max(ceil(_EMPTY_RATIO * len(crops)), 1), len(empty))
    return crops + [Crop(empty[start::count], 0, []) for start in range(count)]
