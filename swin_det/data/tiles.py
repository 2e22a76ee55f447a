"""Cover a large image with overlapping tiles, to predict in or to train on."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

import numpy as np

from swin_det.data.annotations import Annotations
from swin_det.data.patches import Patch
from swin_det.errors import InputError

Tile = tuple[int, int, int, int]  # left, top, right, bottom

_MIN_SIDE = 32
_OVERLAP = 0.25  # of a tile, at least
_EMPTY_SHARE = 0.2  # empty crops in an epoch, for each one with objects
_FEW_PIXELS = 12


class Instance(NamedTuple):
    box: np.ndarray  # [4]: left, top, right, bottom
    score: float
    label: int
    patch: Patch | None


class Crop(NamedTuple):
    """One sample of an epoch: any of these tiles, moved by up to `play` along each axis."""

    tiles: list[Tile]
    play: int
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
    play, crops, empty = int(side * _OVERLAP), [], []
    for tile in cover(height, width, side):
        gaps = np.maximum(boxes[:, :2] - tile[2:], tile[:2] - boxes[:, 2:]).max(1)
        if (gaps < 0).any():
            crops.append(Crop([tile], play, np.flatnonzero(gaps < play).tolist()))
        else:
            empty.append(tile)
    count = min(max(ceil(_EMPTY_SHARE * len(crops)), 1), len(empty))
    return crops + [Crop(empty[start::count], 0, []) for start in range(count)]


def crops_of(labels: Annotations, side: int) -> Iterator[Crop]:
    by_image = labels.by_image()
    for image in labels.images:
        boxes = np.reshape([item["bbox"] for item in by_image[image["id"]]], (-1, 2, 2))
        yield from training_crops(
            image["height"], image["width"], boxes.cumsum(1).reshape(-1, 4), side
        )


def small_objects_note(labels: Annotations, size: tuple[int, int]) -> str | None:
    """A hint, if shrinking the images to within `size` would leave little of most objects."""
    sides = {
        i["id"]: (i["width"], i["height"]) for i in labels.images if i["width"] and i["height"]
    }
    scales = {key: min(max(size) / max(each), min(size) / min(each)) for key, each in sides.items()}
    shrunk = [
        (item["bbox"][2] * item["bbox"][3]) ** 0.5 * scale
        for item in labels.instances
        if (scale := scales.get(item["image_id"], 1)) <= 0.5
    ]
    if 2 * (small := sum(side < _FEW_PIXELS for side in shrunk)) <= len(labels.instances):
        return None
    return (
        f"{small} of {len(labels.instances)} objects would be under {_FEW_PIXELS} pixels across at "
        f"the training size of {max(size)}x{min(size)}. "
        f"Train at their own scale with --tile {min(size)}."
    )
