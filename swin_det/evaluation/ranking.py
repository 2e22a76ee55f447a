"""AP from matches that a scorer has made, with each image counted any number of times."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

RECALLS = np.linspace(0, 1, 101)  # at which COCO reads the precision
_VALUES_AT_ONCE = 2**21


class Ranking(NamedTuple):
    """One class's D scored detections, the best first, and how they fared at each of T IoUs."""

    detections: np.ndarray  # [D] indices into the list of detections
    images: np.ndarray  # [D] indices into the list of images
    is_right: np.ndarray  # [T, D]
    is_ignored: np.ndarray  # [T, D] as one on a crowd is
    labels: np.ndarray  # [L] indices into the list of labels, without crowds
    label_images: np.ndarray  # [L]
    is_found: np.ndarray  # [L] at the lowest IoU


def rankings_of(
    records: Iterable[Mapping[str, Any] | None], all_areas: Sequence[float], images: np.ndarray
) -> dict[int, Ranking]:
    """Gather a scorer's `evalImgs` by class number. Its ids count from 1, and `images` has the
    index of the image that each image id stands for."""
    by_class = defaultdict(list)
    for record in records:
        if record and list(record["aRng"]) == list(all_areas):
            by_class[int(record["category_id"]) - 1].append(record)
    return {label: _ranking(each, images) for label, each in by_class.items()}


def _ranking(records: list[Mapping[str, Any]], image_of_id: np.ndarray) -> Ranking:
    def joined(key: str, kind: type) -> np.ndarray:
        return np.concatenate([np.asarray(record[key], kind) for record in records], -1)

    def images_of(key: str) -> np.ndarray:
        ids = [record["image_id"] - 1 for record in records]
        return np.repeat(image_of_id[ids], [len(record[key]) for record in records])

    records.sort(key=lambda record: record["image_id"])  # which breaks ties in score
    order = np.argsort(-joined("dtScores", float), kind="stable")
    is_ignored, counts = joined("dtIgnore", bool)[:, order], ~joined("gtIgnore", bool)
    return Ranking(
        detections=joined("dtIds", int)[order] - 1,
        images=images_of("dtIds")[order],
        is_right=joined("dtMatches", bool)[:, order] & ~is_ignored,
        is_ignored=is_ignored,
        labels=joined("gtIds", int)[counts] - 1,
        label_images=images_of("gtIds")[counts],
        is_found=joined("gtMatches", bool)[0, counts],
    )


def weighted_ap(rankings: Iterable[Ranking], weights: np.ndarray) -> np.ndarray:
    """Return COCO's AP, [R], for R sets that hold each image as often as `weights`, [R, images],
    says. As in COCO, a class with no label in a set is left out. A set with none at all is NaN."""
    total, classes = np.zeros(len(weights)), np.zeros(len(weights))
    for ranking in rankings:
        step = max(_VALUES_AT_ONCE // max(len(ranking.images), len(ranking.labels), 1), 1)
        for start in range(0, len(weights), step):
            rows = slice(start, start + step)
            labelled = weights[rows].take(ranking.label_images, 1).sum(1)
            total[rows] += _class_ap(ranking, weights[rows], labelled) * (labelled > 0)
            classes[rows] += labelled > 0
    return total / np.where(classes, classes, np.nan)


def _class_ap(ranking: Ranking, weights: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    copies = weights.take(ranking.images, 1)  # [R, D]
    detected, aps = copies.cumsum(1, np.int32), []
    for is_right, is_ignored in zip(ranking.is_right, ranking.is_ignored, strict=True):
        right, ignored = np.flatnonzero(is_right), np.flatnonzero(is_ignored)
        counted = detected.take(right, 1)
        if ignored.size:
            skipped = np.pad(copies.take(ignored, 1).cumsum(1, np.int32), ((0, 0), (1, 0)))
            counted -= skipped.take(np.searchsorted(ignored, right), 1)
        aps.append(interpolated_ap(copies.take(right, 1).cumsum(1, np.int32), counted, labelled))
    return np.mean(aps, 0)


def interpolated_ap(right: np.ndarray, counted: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Return the mean, over `RECALLS`, of the best precision at that recall or a higher one.

    Precision peaks only at right detections, so the others need not be listed.

    Args:
        right: [R, K], the number of right detections up to and including each of the K.
        counted: [R, K], the number of all detections up to there.
        labelled: [R], the number of labels.
    """
    precision = right / np.maximum(counted, 1)
    best_ahead = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
    reached = np.searchsorted(RECALLS, right / np.maximum(labelled, 1)[:, None], "right")
    return (best_ahead * np.diff(reached, prepend=0)).sum(1) / len(RECALLS)
