"""Match detections to labels by COCO's rule, for all images, IoUs and sizes at once.

pycocotools visits every pair of an image and a class in Python, though most have no label.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle

from swin_det.evaluation.ranking import Ranking, interpolated_ap

IOUS = np.linspace(0.5, 0.95, 10)
_AREAS = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])  # all, small to large


class Row(NamedTuple):
    """A label or a detection as a COCO file has it. Each kind of id counts from 1."""

    id: int
    image_id: int
    category_id: int
    area: float
    iscrowd: int
    score: float
    bbox: Sequence[float]
    segmentation: Any = None  # as RLE, where masks are scored
    is_excused: bool = False  # whether a detection that finds no label is not counted as wrong


class Matched(NamedTuple):
    """The figures of each class, which are -1 where it has no label of that size."""

    ap: np.ndarray  # [IoUs, classes, areas]
    recall: np.ndarray  # [IoUs, classes, areas, limits]
    rankings: dict[int, Ranking]  # by class, from 0


def match(
    labels: list[Row],
    found: list[Row],
    classes: int,
    limits: Sequence[int],
    images: np.ndarray,
    thresholds: np.ndarray = IOUS,
) -> Matched:
    """Score one kind of shape. `limits` are on a class's detections in one image, the largest last.
    `images` has the index of the image that each image id stands for."""
    labels, label_groups = _grouped(labels, len(images))
    found, groups = _grouped(found, len(images), limits[-1])
    places = np.arange(len(groups)) - np.searchsorted(groups, groups)  # [D], within each group
    crowds = _column(labels, "iscrowd", bool)
    counts = _has_size(labels) & ~crowds  # [areas, L]

    is_right = np.zeros((len(_AREAS), len(thresholds), len(found)), bool)
    is_ignored = np.repeat(
        (~_has_size(found) | _column(found, "is_excused", bool))[:, None], len(thresholds), 1
    )
    is_taken = np.zeros((len(_AREAS), len(thresholds), len(labels)), bool)
    detections, targets, ious = _near_pairs(labels, found, label_groups, groups, thresholds.min())
    order = np.lexsort((targets, ious, detections, places[detections]))
    # In each round, every group's next detection takes its label.
    for pairs in np.split(order, np.flatnonzero(np.diff(places[detections[order]])) + 1):
        detection, label, size = detections[pairs], targets[pairs], len(pairs)
        is_free = (ious[pairs] >= thresholds[:, None]) & (~is_taken[:, :, label] | crowds[label])
        # A label that counts comes before any that does not, and then the higher IoU.
        preference = (np.arange(1, size + 1) + size * counts[:, None, label]) * is_free
        best = np.maximum.reduceat(preference, np.flatnonzero(np.diff(detection, prepend=-1)), 2)
        area, iou, _ = best.nonzero()
        chosen = (best[best > 0] - 1) % max(size, 1)
        is_taken[area, iou, label[chosen]] = True
        is_right[area, iou, detection[chosen]] = counts[area, label[chosen]]
        is_ignored[area, iou, detection[chosen]] = ~counts[area, label[chosen]]

    shape = (len(thresholds), classes, len(_AREAS))
    matched = Matched(np.full(shape, -1.0), np.full((*shape, len(limits)), -1.0), {})
    scores, ids, label_ids = (
        _column(found, "score", float),
        _column(found, "id"),
        _column(labels, "id"),
    )
    starts = np.arange(classes + 1) * len(images)
    bounds = zip(
        *(pairwise(np.searchsorted(g, starts)) for g in (groups, label_groups)), strict=True
    )
    for number, ((start, stop), label_range) in enumerate(bounds):
        ranked, own = (
            start + np.argsort(-scores[start:stop], kind="stable"),
            np.arange(*label_range),
        )
        right, ignored = is_right[:, :, ranked], is_ignored[:, :, ranked]
        labelled = counts[:, own].sum(1)
        for row in np.flatnonzero(labelled):
            matched.ap[:, number, row] = _ap(right[row], ignored[row], labelled[row])
            hits = [right[row][:, places[ranked] < limit].sum(1) for limit in limits]
            matched.recall[:, number, row] = np.transpose(hits) / labelled[row]
        own = own[counts[0, own]]
        if ranked.size or own.size:
            matched.rankings[number] = Ranking(
                detections=ids[ranked] - 1,
                images=images[groups[ranked] % len(images)],
                is_right=right[0].copy(),
                is_ignored=ignored[0].copy(),
                labels=label_ids[own] - 1,
                label_images=images[label_groups[own] % len(images)],
                is_found=is_taken[0, 0, own],
            )
    return matched


def _column(rows: list[Row], name: str, kind: type = int) -> np.ndarray:
    index = Row._fields.index(name)
    return np.array([row[index] for row in rows], kind)


def _grouped(rows: list[Row], images: int, limit: float = np.inf) -> tuple[list[Row], np.ndarray]:
    """Return the rows by class, image and falling score, and the group of each: a number for its
    class and image. A group keeps its first `limit`."""
    groups = (_column(rows, "category_id") - 1) * images + _column(rows, "image_id") - 1
    order = np.lexsort((-_column(rows, "score", float), groups))
    order = order[np.arange(len(order)) - np.searchsorted(groups[order], groups[order]) < limit]
    return [rows[index] for index in order.tolist()], groups[order]


def _has_size(rows: list[Row]) -> np.ndarray:
    """Return which lie in each range of areas: [areas, N]."""
    areas = _column(rows, "area", float)
    return (areas >= _AREAS[:, :1]) & (areas <= _AREAS[:, 1:])


def _near_pairs(
    labels: list[Row],
    found: list[Row],
    label_groups: np.ndarray,
    groups: np.ndarray,
    min_iou: float,
) -> tuple[np.ndarray, ...]:
    """Return the detection, the label and the IoU of each pair that could match."""
    shared = np.intersect1d(label_groups, groups)
    ends = [
        np.searchsorted(g, n).tolist() for g in (groups, label_groups) for n in (shared, shared + 1)
    ]
    pairs = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for start, stop, first, last in zip(*ends, strict=True):
        crowds = [row.iscrowd for row in labels[first:last]]
        ious = rle.iou(_shapes(found[start:stop]), _shapes(labels[first:last]), crowds)
        rows, columns = np.nonzero(ious >= min_iou)
        pairs.append((rows + start, columns + first, ious[rows, columns]))
    return tuple(map(np.concatenate, zip(*pairs, strict=True)))


def _shapes(rows: list[Row]) -> Any:
    if rows[0].segmentation is None:
        return np.array([row.bbox for row in rows], float)
    return [row.segmentation for row in rows]


def _ap(is_right: np.ndarray, is_ignored: np.ndarray, labelled: int) -> np.ndarray:
    """Return a class's AP at each IoU, from [IoUs, D] with the best detection first."""
    peaks = is_right.any(0)
    counted = (~is_ignored).cumsum(1)[:, peaks]
    return interpolated_ap(is_right[:, peaks].cumsum(1), counted, np.full(len(is_right), labelled))
