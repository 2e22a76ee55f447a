"""Join what overlapping tiles find, across their seams."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.objects import Detection
from swin_det.data.geometry.tiles import Tile

Key = tuple[int, int]  # a tile's number, and a detection's within it

_SAME_OBJECT_IOU = 0.5  # within what both tiles see
_NESTED_FRACTION = 0.8  # of a box, for it to count as within another
_SEAM_MARGIN = 0.02  # of a tile; a box that ends this near a seam may be cut by it
_MIN_SCORE_RATIO = 0.5  # of a piece's score, for a detection in the whole image to replace it


def join(tiles: Sequence[Tile], in_tiles: Sequence[Sequence[Detection]]) -> list[Detection]:
    """Each tile's detections are in its own pixels; those returned are in the image's."""
    found = [[_moved(i, tile) for i in items] for tile, items in zip(tiles, in_tiles, strict=True)]
    interiors = _interiors(np.array(tiles, float))  # [tiles, 4]
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    objects = DisjointSet((t, n) for t, items in enumerate(found) for n in range(len(items)))
    for first, second in _neighbours(tiles, [t for t, items in enumerate(found) if items]):
        (a, b, c, d), (e, f, g, h) = tiles[first], tiles[second]
        shared = (max(a, e), max(b, f), min(c, g), min(d, h))
        if shared[0] < shared[2] and shared[1] < shared[3]:
            for one, other in _same_objects(found[first], found[second], shared):
                objects.merge((first, one), (second, other))

    joined = []
    for keys in map(sorted, objects.subsets()):
        parts = [found[t][n] for t, n in keys]
        whole = [found[t][n] for t, n in keys if _holds(interiors[t], found[t][n].box)]
        if whole and _is_all_of(best := max(whole, key=lambda item: item.score), parts):
            joined.append(best)
        elif len(parts) > 1:
            joined.append(_union(parts))
        elif not _holds(interiors, parts[0].box).any():  # else a sliver of what another tile saw
            joined.append(parts[0])
    return joined


def with_whole_image(
    tiles: Sequence[Tile], joined: Sequence[Detection], whole: Sequence[Detection]
) -> list[Detection]:
    """Add the objects of one pass over the whole image to those that `join` gave.

    Tiles see an object in more detail, so theirs stands where one tile held all of it. Where none
    did, the whole image's takes the place of the pieces, unless it is far less sure.
    """
    if not joined:
        return list(whole)
    boxes = np.array([item.box for item in joined])  # [n, 4]
    scores, labels = np.array([(item.score, item.label) for item in joined]).T
    interiors = _interiors(np.array(tiles, float))
    is_cut = np.array([not _holds(interiors, box).any() for box in boxes])
    is_kept, added = np.ones(len(joined), bool), []
    for item in sorted(whole, key=lambda item: -item.score):
        low, high = np.maximum(boxes[:, :2], item.box[:2]), np.minimum(boxes[:, 2:], item.box[2:])
        common = _area(np.hstack([low, high])) * (labels == item.label) * is_kept
        is_same = common > _SAME_OBJECT_IOU * (_area(boxes) + _area(item.box) - common)
        is_piece = is_same | (common > _NESTED_FRACTION * _area(boxes))
        is_replaced = is_piece & is_cut & (item.score >= _MIN_SCORE_RATIO * scores)
        if not (is_same & ~is_replaced).any():
            is_kept &= ~is_replaced
            added.append(item)
    return [*compress(joined, is_kept), *added]


def _neighbours(tiles: Sequence[Tile], numbers: list[int]) -> Iterator[tuple[int, int]]:
    """The pairs whose rows overlap. Tiles come row by row."""
    for place, first in enumerate(numbers, start=1):
        for second in numbers[place:]:
            if tiles[second][1] >= tiles[first][3]:
                break
            yield first, second


def _moved(item: Detection, tile: Tile) -> Detection:
    x, y = tile[:2]
    mask = item.mask and CroppedMask(item.mask.pixels, item.mask.left + x, item.mask.top + y)
    return item._replace(box=item.box + np.array([x, y, x, y]), mask=mask)


def _interiors(tiles: np.ndarray) -> np.ndarray:
    """Each tile less a margin along its seams. The image's own edges cut nothing."""
    image = np.concatenate([tiles[:, :2].min(0), tiles[:, 2:].max(0)])
    inwards = np.array([1, 1, -1, -1])
    margin = max(_SEAM_MARGIN * (tiles[0, 2:] - tiles[0, :2]).max(), 2)
    return tiles + inwards * np.where(tiles == image, -np.inf, margin)


def _holds(regions: np.ndarray, box: np.ndarray) -> Any:
    """Either may be a stack of boxes."""
    return (regions[..., :2] <= box[..., :2]).all(-1) & (box[..., 2:] <= regions[..., 2:]).all(-1)


def _is_all_of(item: Detection, parts: Sequence[Detection]) -> bool:
    """A box may stop short of a seam, though its object goes on beyond it."""
    extent = _extent([part.box for part in parts])
    return _area(item.box) >= _NESTED_FRACTION * _area(extent)


def _same_objects(
    ones: Sequence[Detection], others: Sequence[Detection], shared: Tile
) -> Iterator[Key]:
    """One to one, the best pairs first, so that neighbours within a tile stay apart."""
    low, high = np.array(shared[:2] * 2), np.array(shared[2:] * 2)
    one = np.array([item.box for item in ones]).clip(low, high)[:, None]  # [n, 1, 4]
    other = np.array([item.box for item in others]).clip(low, high)[None]  # [1, m, 4]
    corners = [np.maximum(one, other)[..., :2], np.minimum(one, other)[..., 2:]]
    common = _area(np.concatenate(corners, -1))
    iou = common / np.maximum(_area(one) + _area(other) - common, 1e-9)  # [n, m]
    # What lies beyond the strip may widen one tile's box, which then holds the other's.
    is_nested = common >= _NESTED_FRACTION * np.maximum(np.minimum(_area(one), _area(other)), 1e-9)
    leaves = [~_holds(np.array(shared), np.array([i.box for i in each])) for each in (ones, others)]
    iou = np.where(is_nested & np.logical_or.outer(*leaves), (1 + iou) / 2, iou)
    iou *= np.equal.outer([item.label for item in ones], [item.label for item in others])
    for row, column in np.argwhere(iou):
        if (a := ones[row].mask) and (b := others[column].mask):
            pixels = a.within(*shared), b.within(*shared)
            if either := (pixels[0] | pixels[1]).sum():
                iou[row, column] = (pixels[0] & pixels[1]).sum() / either
    while iou.max() >= _SAME_OBJECT_IOU:
        row, column = np.unravel_index(iou.argmax(), iou.shape)
        iou[row], iou[:, column] = 0, 0
        yield int(row), int(column)


def _union(parts: Sequence[Detection]) -> Detection:
    best = max(parts, key=lambda item: item.score)
    joined = best._replace(box=_extent([part.box for part in parts]))
    if masks := [part.mask for part in parts if part.mask and part.mask.pixels.size]:
        region = _extent([np.array(mask.box) for mask in masks]).tolist()
        pixels = np.logical_or.reduce([mask.within(*region) for mask in masks])
        joined = joined._replace(mask=CroppedMask(pixels, *region[:2]))
    return joined


def _extent(boxes: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.min(boxes, 0)[:2], np.max(boxes, 0)[2:]])


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)
