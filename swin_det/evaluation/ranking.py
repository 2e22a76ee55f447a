"""AP from matched detections, with each image counted any number of times."""

from collections.abc import Iterable
from typing import NamedTuple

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

    def precision(self) -> np.ndarray:
        """Return the best precision at each of `RECALLS` or beyond, at the lowest IoU."""
        right = self.is_right[0].cumsum()
        precision = np.append(right / np.maximum((~self.is_ignored[0]).cumsum(), 1), 0)
        best_ahead = np.maximum.accumulate(precision[::-1])[::-1]
        return best_ahead[np.searchsorted(right / len(self.labels), RECALLS)]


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
