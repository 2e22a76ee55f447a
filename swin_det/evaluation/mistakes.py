"""Pair detections with labels by their boxes, whatever the class, to show where a model errs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from math import floor
from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle

from swin_det.constants import DEFAULT_SCORE
from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations
from swin_det.data.values import Id

MATCH_IOU = 0.5
MISSED, FALSE, WRONG_CLASS = "missed", "false", "wrong class"
_DECIMALS = range(2, 10)


class Rates(NamedTuple):
    """Of the detections that reach each score, the highest score first. All are [scores]."""

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray


@dataclass(frozen=True)
class Mistakes:
    threshold: float  # the score that gives the best F1; weaker detections do not count
    rates: Rates
    confusion: np.ndarray  # [labelled class, detected class], each with a last entry for "none"
    verdicts: dict[int, str]  # by the `id()` of each label or detection that is part of a mistake
    by_image: dict[Id, int]  # misses, false positives and wrong classes
    lowest_iou: dict[Id, float]  # of an image's pairs; it ranks those with as many mistakes

    @property
    def advice(self) -> str:
        right = self.confusion.trace()
        if not right:
            return "No detection is right yet, so there is no best threshold."
        labelled, detected = self.confusion[:-1].sum(), self.confusion[:, :-1].sum()
        return (
            f"The best threshold is {self.threshold}: {detected} detections for {labelled} "
            f"objects, with precision {right / detected:.2f}, recall {right / labelled:.2f} "
            f"and F1 {2 * right / (labelled + detected):.2f}."
        )


class _Pair(NamedTuple):
    label: Annotation | None
    detection: Annotation | None
    overlap: float = 1.0

    @property
    def score(self) -> float:
        return self.detection.score if self.detection else -np.inf


def find_mistakes(
    truth: Annotations, detections: list[Annotation], classes: Sequence[str]
) -> Mistakes:
    none, label_of = len(classes), {key: n for n, key in enumerate(truth.category_ids(classes))}
    found = defaultdict(list)
    for item in sorted(detections, key=lambda item: -item.score):
        found[item.image_id].append(item)

    def classes_of(pair: _Pair) -> list[int]:
        return [label_of[item.category_id] if item else none for item in pair[:2]]

    pairs = {key: _pair(labels, found[key]) for key, labels in truth.by_image().items()}
    rows = [(pair.score, *classes_of(pair)) for each in pairs.values() for pair in each]
    rates = _rates(np.reshape(rows, (-1, 3)), none)
    threshold = _best_threshold(rates)

    confusion = np.zeros((none + 1, none + 1), int)
    verdicts: dict[int, str] = {}
    counts: Counter[Id] = Counter()
    for key, each in pairs.items():
        for pair in each:
            if pair.score < threshold:
                if pair.label is None:
                    continue
                pair = pair._replace(detection=None)
            (labelled, detected), items = classes_of(pair), [item for item in pair[:2] if item]
            confusion[labelled, detected] += 1
            if labelled != detected:
                counts[key] += 1
                verdict = MISSED if detected == none else FALSE if labelled == none else WRONG_CLASS
                verdicts |= dict.fromkeys(map(id, items), verdict)
    lowest = {key: min((pair.overlap for pair in each), default=1.0) for key, each in pairs.items()}
    by_image = {key: counts[key] for key in pairs}
    return Mistakes(threshold, rates, confusion, verdicts, by_image, lowest)


def _pair(labels: list[Annotation], found: list[Annotation]) -> list[_Pair]:
    """Each detection, best score first, takes a free label: one of its own class if it can."""
    crowds = np.array([label.iscrowd for label in labels], bool)
    classes = [label.category_id for label in labels]
    free = ~crowds
    overlaps = box_overlaps(found, labels)
    is_lone = np.all(overlaps < MATCH_IOU, axis=1)
    pairs = [_Pair(None, detection) for detection in compress(found, is_lone)]
    for index in np.flatnonzero(np.logical_not(is_lone)):
        detection, overlap = found[index], overlaps[index]
        is_near = overlap >= MATCH_IOU
        is_alike = np.array([key == detection.category_id for key in classes], bool)
        if (is_near & free).any():
            best = ((overlap + is_alike) * (is_near & free)).argmax()
            free[best] = False
            pairs.append(_Pair(labels[best], detection, float(overlap[best])))
        elif not (is_near & crowds & is_alike).any():
            pairs.append(_Pair(None, detection))
    return pairs + [_Pair(labels[index], None) for index in np.flatnonzero(free)]


def box_overlaps(found: list[Annotation], labels: list[Annotation]) -> np.ndarray:
    """Return IoUs as [found, labels]. For a crowd, it is the share of the detection within it."""
    boxes = [np.array([i.bbox for i in each], float).reshape(-1, 4) for each in (found, labels)]
    crowds = [bool(label.iscrowd) for label in labels]
    return np.reshape(rle.iou(*boxes, crowds), (len(found), len(labels)))


def _rates(pairs: np.ndarray, none: int) -> Rates:
    """`pairs` is [N, 3]: the score, the labelled class and the detected class."""
    scores, labelled, detected = pairs[np.argsort(-pairs[:, 0], kind="stable")].T
    hits, kept = np.cumsum(labelled == detected), np.arange(1, len(pairs) + 1)
    objects = (labelled != none).sum()
    ends_a_tie = (scores != np.append(scores[1:], np.nan)) & (detected != none)
    columns = (scores, hits / kept, hits / max(objects, 1), 2 * hits / (kept + objects))
    return Rates(*(column[ends_a_tie] for column in columns))


def _best_threshold(rates: Rates) -> float:
    """A short number between the weakest score to keep and the next. It can be printed and typed
    again, and still keeps the same detections."""
    if not rates.f1.any():
        return DEFAULT_SCORE
    kept, *weaker = rates.scores[rates.f1.argmax() :][:2].tolist()
    dropped = weaker[0] if weaker else floor(kept * 100) / 100 - 0.005  # nothing is known below
    middles = (max(round((kept + dropped) / 2, decimals), 0.0) for decimals in _DECIMALS)
    return next((middle for middle in middles if dropped < middle < kept), kept)
