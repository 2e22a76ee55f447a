"""COCO's three forms of mask: polygons, RLE as a list of runs, and RLE as text."""

import re
from collections.abc import Sequence
from math import hypot
from typing import Any

import numpy as np
from pycocotools import mask as rle

from swin_det.data.values import Record, as_numbers, as_whole

Mask = list[list[float]] | Record

_MERGED_AT_ONCE = 32  # polygons
AREA_RANGES = {"small": "under 32x32 px", "medium": "32x32 to 96x96 px", "large": "over 96x96 px"}
_MIN_COORDINATES, _MAX_OUTLINE = 6, 10**7
_RLE_TEXT = re.compile(r"[0-o]*[0-O]")  # the last character must end a number
_TEXTS_AT_ONCE = 256


class MalformedMaskError(ValueError):
    pass


def read_mask(value: Any) -> tuple[Mask | None, bool]:
    """Return the mask in COCO's own spelling, and whether a degenerate polygon was left out."""
    if not value:
        return None, False
    if type(value) is dict:
        return _read_rle(value), False
    if type(value) is not list:
        raise MalformedMaskError
    if len(value) == 1 and type(value[0]) is dict:
        return _read_rle(value[0]), False
    if type(value[0]) is not list or (len(value[0]) == 2 and _are_points(value)):
        value = [value]  # one polygon, without the outer list
    polygons, degenerate = [], False
    for part in value:
        numbers = as_numbers(part)
        if numbers is None and _are_points(part):
            numbers = as_numbers([number for point in part for number in point])
        if numbers is None:
            raise MalformedMaskError
        if len(numbers) >= _MIN_COORDINATES and len(numbers) % 2 == 0:
            polygons.append(_of_bounded_length(numbers))
        elif numbers:
            degenerate = True
    return polygons or None, degenerate


def _of_bounded_length(polygon: list[float]) -> list[float]:
    """pycocotools allocates for every pixel of the outline, and crashes if that overflows."""
    if len(polygon) * hypot(*polygon) > _MAX_OUTLINE:  # else it cannot be that long
        steps = np.diff(np.reshape([*polygon, *polygon[:2]], (-1, 2)), axis=0)
        if np.abs(steps).max(1).sum() > _MAX_OUTLINE:
            raise MalformedMaskError
    return polygon


def _are_points(values: Any) -> bool:
    return type(values) is list and all(type(v) is list and len(v) == 2 for v in values)


def _read_rle(value: Record) -> Record:
    size = [as_whole(side) for side in as_numbers(value.get("size")) or []]
    counts = value.get("counts")
    if len(size) != 2 or not all(side and side > 0 for side in size):
        raise MalformedMaskError
    if type(counts) is not str:
        counts = as_numbers(counts, limit=2**32)
        if not counts or min(counts) < 0:
            raise MalformedMaskError
        counts = list(map(int, counts))
    elif not _RLE_TEXT.fullmatch(counts):
        raise MalformedMaskError
    return dict(size=size, counts=counts)


def cover_their_images(masks: Sequence[Record]) -> list[bool]:
    """Whether each RLE's runs add up to its size. pycocotools never returns if they do not."""
    texts = [mask["counts"] for mask in masks if type(mask["counts"]) is str]
    totals = (
        total
        for start in range(0, len(texts), _TEXTS_AT_ONCE)
        for total in _run_totals(texts[start : start + _TEXTS_AT_ONCE])
    )
    return [
        (next(totals) if type(mask["counts"]) is str else sum(mask["counts"]))
        == mask["size"][0] * mask["size"][1]
        for mask in masks
    ]


def _run_totals(texts: Sequence[str]) -> list[int]:
    numbers, ends = _numbers("".join(texts))
    stops = np.searchsorted(ends, np.cumsum([len(text) for text in texts]))  # [texts]
    sizes = np.diff(stops, prepend=0)
    runs_it_enters = (np.repeat(stops, sizes) - np.arange(len(numbers)) + 1) >> 1
    runs_it_enters[stops - sizes] = 1
    return np.add.reduceat(numbers * runs_it_enters, stops - sizes).tolist()


def to_rle(mask: Mask, height: int, width: int) -> Record:
    """In pycocotools' compressed form."""
    if isinstance(mask, list):
        parts = rle.frPyObjects(mask, height, width)
        while len(parts) > _MERGED_AT_ONCE:  # merging takes time for the square of their number
            starts = range(0, len(parts), _MERGED_AT_ONCE)
            parts = [rle.merge(parts[start : start + _MERGED_AT_ONCE]) for start in starts]
        return rle.merge(parts)
    return rle.frPyObjects(mask, *mask["size"]) if isinstance(mask["counts"], list) else mask


def box_of(mask: Mask) -> list[float]:
    """[x, y, width, height]"""
    if isinstance(mask, dict):
        return rle.toBbox(to_rle(mask, *mask["size"])).tolist()
    xs, ys = ([number for part in mask for number in part[axis::2]] for axis in (0, 1))
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def canvas_of(mask: Mask) -> tuple[int, int]:
    """A height and width that hold the mask, for an image whose size is not known."""
    if isinstance(mask, dict):
        return mask["size"][0], mask["size"][1]
    x, y, width, height = box_of(mask)
    return max(int(y + height), 0) + 2, max(int(x + width), 0) + 2


def outline_of(box: Sequence[float]) -> list[list[float]]:
    """The polygon of an [x, y, width, height] box."""
    x, y, width, height = box
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


def _numbers(text: str) -> tuple[np.ndarray, np.ndarray]:
    """A character holds five bits of a signed number, lowest first, and a sixth for "more". From
    the fourth on, a number is the change from the run two before. Also gives where each ends."""
    codes = np.frombuffer(text.encode(), np.uint8) - np.uint8(48)  # [characters]
    ends = np.flatnonzero(codes < 32)  # [numbers]
    numbers = (codes[ends] ^ 16).astype(np.int64) - 16
    lengths = np.diff(ends, prepend=-1)
    longer, back = np.flatnonzero(lengths > 1), 1
    while longer.size:
        numbers[longer] = numbers[longer] * 32 + (codes[ends[longer] - back] & 31)
        back += 1
        longer = longer[lengths[longer] > back]

    return numbers, ends


def runs_of(mask: Record) -> np.ndarray:
    """Of a compressed RLE: the lengths, down the columns, starting with an empty one."""
    counts = mask["counts"]
    runs = _numbers(counts if isinstance(counts, str) else counts.decode())[0]
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs
