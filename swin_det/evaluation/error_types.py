"""Sort a detector's wrong boxes by kind, and find the AP50 that each kind costs.

The kinds and their costs are those of Bolya et al., "TIDE: A General Toolbox for Identifying Object
Detection Errors", ECCV 2020.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from swin_det.data.geometry.objects import Annotation
from swin_det.data.values import Id
from swin_det.evaluation.coco import Evaluation
from swin_det.evaluation.mistakes import MATCH_IOU, MISSED, WRONG_CLASS, box_overlaps
from swin_det.evaluation.ranking import interpolated_ap

BACKGROUND, LOOSE_BOX, DUPLICATE = "background", "loose box", "duplicate"
BOTH = "wrong class and loose box"
ERROR_KINDS = (MISSED, BACKGROUND, WRONG_CLASS, LOOSE_BOX, DUPLICATE, BOTH)
BACKGROUND_IOU = 0.1


class Error(NamedTuple):
    kind: str
    item: Annotation  # the detection, or the label that was missed
    label: Annotation | None = None  # the one that the detection is near
    iou: float | None = None  # between those two
    would_be_right: bool = False  # once its class or its box was mended


class Breakdown(NamedTuple):
    errors: list[Error]  # the most confident first, and then the labels that were missed
    costs: dict[str, float]  # by kind: the gain in box AP50 if it alone were mended


def break_down(evaluation: Evaluation) -> Breakdown | None:
    """Return None if no boxes were scored against labels."""
    if evaluation.metrics.get("bbox_mAP") is None:
        return None
    right: list[Annotation] = []
    wrong: dict[Id, list[Annotation]] = defaultdict(list)  # by image
    labels: dict[Id, list[Annotation]] = defaultdict(list)
    unfound: dict[int, Annotation] = {}  # by `id()`
    for ranking in evaluation.rankings["bbox"].values():
        right += [evaluation.detections[n] for n in ranking.detections[ranking.is_right[0]]]
        for index in ranking.detections[~ranking.is_right[0] & ~ranking.is_ignored[0]]:
            wrong[evaluation.detections[index].image_id].append(evaluation.detections[index])
        for index, is_found in zip(ranking.labels, ranking.is_found, strict=True):
            label = evaluation.truth.instances[index]
            labels[label.image_id].append(label)
            if not is_found:
                unfound[id(label)] = label

    errors = [error for key, found in wrong.items() for error in _sort_out(found, labels[key])]
    errors.sort(key=lambda error: -error.item.score)
    for index, error in enumerate(errors):  # a label goes to the best detection that nearly has it
        if error.kind in (LOOSE_BOX, WRONG_CLASS) and id(error.label) in unfound:
            del unfound[id(error.label)]
            errors[index] = error._replace(would_be_right=True)
    errors += [Error(MISSED, label) for label in unfound.values()]

    counts = Counter(label.category_id for each in labels.values() for label in each)
    before = _ap_without(None, right, errors, counts)
    costs = {
        kind: max(_ap_without(kind, right, errors, counts) - before, 0) for kind in ERROR_KINDS
    }
    return Breakdown(errors, costs)


def _sort_out(found: list[Annotation], labels: list[Annotation]) -> Iterator[Error]:
    """Yield the error that each of an image's wrong detections is."""
    if not labels:
        yield from (Error(BACKGROUND, item) for item in found)
        return
    overlaps = box_overlaps(found, labels)  # [found, labels]
    is_alike = np.array([[i.category_id == label.category_id for label in labels] for i in found])
    own, other = overlaps * is_alike, overlaps * ~is_alike
    columns = (own.max(1), own.argmax(1), other.max(1), other.argmax(1))
    for item, own_iou, own_label, other_iou, other_label in zip(
        found, *(column.tolist() for column in columns), strict=True
    ):
        if BACKGROUND_IOU <= own_iou < MATCH_IOU:
            yield Error(LOOSE_BOX, item, labels[own_label], own_iou)
        elif other_iou >= MATCH_IOU:
            yield Error(WRONG_CLASS, item, labels[other_label], other_iou)
        elif own_iou >= MATCH_IOU:
            yield Error(DUPLICATE, item, labels[own_label], own_iou)
        elif other_iou > BACKGROUND_IOU:
            yield Error(BOTH, item, labels[other_label], other_iou)
        else:
            yield Error(BACKGROUND, item)


def _ap_without(
    kind: str | None, right: list[Annotation], errors: list[Error], labelled: Counter[Id]
) -> float:
    """Return AP50 with the errors of one kind made right where they can be, and else removed."""
    labelled = labelled.copy()
    hits: dict[Id, list[float]] = defaultdict(list)  # scores, by class
    false: dict[Id, list[float]] = defaultdict(list)
    for item in right:
        hits[item.category_id].append(item.score)
    for error in errors:
        if error.kind == MISSED:
            labelled[error.item.category_id] -= kind == MISSED
        elif error.kind != kind:
            false[error.item.category_id].append(error.item.score)
        elif error.label and error.would_be_right:
            hits[error.label.category_id].append(error.item.score)
    aps = [_ap(hits[key], false[key], n) for key, n in labelled.items() if n or false[key]]
    return float(np.mean(aps)) if aps else 1.0


def _ap(hits: list[float], false: list[float], labelled: int) -> float:
    right = np.arange(1, len(hits) + 1)
    false_before = np.searchsorted(np.sort(np.negative(false)), np.sort(np.negative(hits)))
    return interpolated_ap(right[None], (right + false_before)[None], np.array([labelled]))[0]
