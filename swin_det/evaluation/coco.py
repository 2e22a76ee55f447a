"""COCO's twelve figures and AP by class, through pycocotools or hotcoco."""

from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from io import StringIO
from typing import Any

import numpy as np
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from swin_det.constants import COCO_MAX_DETECTIONS, SCORERS
from swin_det.data.geometry.masks import box_of, canvas_of, outline_of, to_rle
from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.instance_records import inside
from swin_det.data.values import Id, Record, id_order
from swin_det.errors import InputError, import_extra
from swin_det.evaluation.ranking import RECALLS, Ranking, rankings_of

KINDS = {"bbox": "Box", "segm": "Mask"}
# In pycocotools' order: each key, as mmdet spells it, and its title.
FIGURES = {
    "mAP": "AP",
    "mAP_50": "AP50",
    "mAP_75": "AP75",
    "mAP_s": "AP small",
    "mAP_m": "AP medium",
    "mAP_l": "AP large",
    "AR@1": "AR at 1",
    "AR@10": "AR at 10",
    "AR@100": "AR at 100",
    "AR_s@100": "AR small",
    "AR_m@100": "AR medium",
    "AR_l@100": "AR large",
}
BY_CLASS = "AP/"

Metrics = dict[str, float | None]  # None where the labels have nothing to score


@dataclass(frozen=True)
class Evaluation:
    truth: Annotations
    detections: list[Annotation]
    classes: tuple[str, ...]
    metrics: Metrics  # such as "bbox_mAP" and "segm_AP/balloon"
    precision: dict[str, np.ndarray]  # for each kind, at IoU 0.5: [101 recalls, classes]
    limit_warning: str | None = None
    rankings: dict[str, dict[int, Ranking]] = field(default_factory=dict)  # by kind and class

    @property
    def class_of_id(self) -> dict[Id, str]:
        """The names of the classes that were scored, by the truth's category ids."""
        return self.truth.class_of_id(self.classes)

    def by_image(self, min_score: float) -> dict[Id, list[Annotation]]:
        kept = [item for item in self.detections if item.score >= min_score]
        return replace(self.truth, instances=kept).by_image()


def load_scorer(name: str) -> tuple[Any, Any]:
    if name not in SCORERS:
        raise InputError(f"The scorer is one of {', '.join(SCORERS)}, not {name!r}.")
    if name == "hotcoco":
        hotcoco = import_extra("hotcoco", "hotcoco")
        return hotcoco.COCO, hotcoco.COCOeval
    return _indexed, COCOeval


def score_detections(
    truth: Annotations,
    detections: list[Annotation],
    classes: Sequence[str],
    kinds: Sequence[str],
    scorer: str = SCORERS[0],
    max_detections: int = COCO_MAX_DETECTIONS,
) -> Evaluation:
    index, evaluator = load_scorer(scorer)
    if not truth.instances:  # a scorer would take minutes over COCO's test-dev to say the same
        keys = [*FIGURES, *(BY_CLASS + name for name in classes)]
        blank: Metrics = {f"{kind}_{key}": None for kind in kinds for key in keys}
        no_curves = dict.fromkeys(kinds, np.full((len(RECALLS), len(classes)), -1.0))
        return Evaluation(truth, detections, tuple(classes), blank, no_curves)
    numbered = Numbered(truth, detections, classes)
    in_order_of_id = np.argsort([numbered.image_number[image.id] for image in truth.images])
    metrics: Metrics = {}
    curves, rankings = {}, {}
    for kind in kinds:
        with redirect_stdout(StringIO()):
            run = evaluator(index(numbered.labels(kind)), index(numbered.detections(kind)), kind)
            run.params.maxDets = [min(limit, max_detections) for limit in (1, 10, max_detections)]
            run.evaluate()
            run.accumulate()
        figures = dict(zip(FIGURES, _summary(run.eval), strict=True))
        precision = np.asarray(run.eval["precision"])[..., 0, -1]  # [IoUs, recalls, classes]
        figures |= {BY_CLASS + name: precision[..., n].mean() for n, name in enumerate(classes)}
        metrics |= {f"{kind}_{k}": float(v) if v >= 0 else None for k, v in figures.items()}
        curves[kind] = precision[0]
        rankings[kind] = rankings_of(run.evalImgs, run.params.areaRng[0], in_order_of_id)
    warning = _describe_limit(truth, detections, max_detections)
    return Evaluation(truth, detections, tuple(classes), metrics, curves, warning, rankings)


def rounded(metrics: Metrics) -> Metrics:
    """Return them to three decimals, as mmdet reports them."""
    return {key: value and round(value, 3) for key, value in metrics.items()}


def _summary(results: Any) -> list[float]:
    """The twelve figures, -1 where there are no labels. pycocotools' own assumes at most 100."""
    precision = np.asarray(results["precision"])[..., -1]  # [IoUs, recalls, classes, areas]
    recall = np.asarray(results["recall"])  # [IoUs, classes, areas, limits]
    parts = [precision[..., 0], precision[0, ..., 0], precision[5, ..., 0]]
    parts += [precision[..., area] for area in (1, 2, 3)]
    parts += [recall[..., 0, limit] for limit in (0, 1, 2)]
    parts += [recall[..., area, -1] for area in (1, 2, 3)]
    return [part[part > -1].mean() if (part > -1).any() else -1 for part in parts]


def _describe_limit(truth: Annotations, detections: list[Annotation], limit: int) -> str | None:
    """Return a warning if the limit leaves detections uncounted or objects out of reach."""
    objects = [item for item in truth.instances if not item.iscrowd]
    counts = [Counter((i.image_id, i.category_id) for i in each) for each in (objects, detections)]
    labelled, detected = (max(each.values(), default=0) for each in counts)
    if (needed := max(labelled, detected)) <= limit:
        return None
    return (
        f"The scores count at most {limit} detections of a class in one image, but there are up to "
        f"{detected}, for {labelled} objects. Count all with --max-detections {needed}."
    )


class Numbered:
    """Labels and detections as a scorer needs them: with distinct whole ids, none of them the 0
    that pycocotools takes for "unmatched"."""

    def __init__(self, truth: Annotations, found: list[Annotation], classes: Sequence[str]) -> None:
        self._truth, self._found, self._classes = truth, found, classes
        self._images = {image.id: image for image in truth.images}
        # In order of id, which is how pycocotools breaks ties in score.
        self.image_number = {key: n for n, key in enumerate(sorted(self._images, key=id_order), 1)}
        self._class_number = {key: n for n, key in enumerate(truth.category_ids(classes), 1)}
        self._sizes = self._canvas_sizes()

    def labels(self, kind: str) -> Record:
        records = []
        for item in self._truth.instances:
            record: Record = dict(bbox=item.bbox, area=item.area, iscrowd=item.iscrowd)
            if kind == "segm":
                # Like a crowd, a label with no mask is neither missed nor a false positive.
                record["iscrowd"] = item.iscrowd if item.segmentation else 1
                record["segmentation"] = self._rle(item)
            records.append((item, record))
        return self._data_set(records)

    def detections(self, kind: str) -> Record:
        records = []
        for item in self._found:
            record: Record = dict(score=item.score, iscrowd=0)
            if kind == "segm" and item.mask_score is not None:
                record["score"] = item.mask_score
            if kind == "bbox":
                box = item.bbox or box_of(item.segmentation or [])
                image = self._images[item.image_id]
                box = inside(box, image) if image.has_clipped_boxes else box
                records.append((item, record | dict(bbox=box, area=box[2] * box[3])))
            elif item.segmentation:
                mask = self._rle(item)
                shape = dict(segmentation=mask, area=float(rle.area(mask)), bbox=box_of(mask))
                records.append((item, record | shape))
        return self._data_set(records)

    def _rle(self, item: Annotation) -> Record:
        mask = item.segmentation or outline_of(item.bbox)
        return to_rle(mask, *self._sizes[item.image_id])

    def _canvas_sizes(self) -> dict[Id, tuple[int, int]]:
        unknown = {key for key, i in self._images.items() if not (i.height and i.width)}
        sizes = {key: (i.height or 1, i.width or 1) for key, i in self._images.items()}
        for item in (*self._truth.instances, *self._found):
            if (key := item.image_id) in unknown:
                height, width = canvas_of(item.segmentation or outline_of(item.bbox))
                sizes[key] = max(sizes[key][0], height), max(sizes[key][1], width)
        return sizes

    def _data_set(self, records: list[tuple[Annotation, Record]]) -> Record:
        sizes = {number: self._sizes[key] for key, number in self.image_number.items()}
        annotations = []
        for number, (item, record) in enumerate(records, 1):
            if category := self._class_number.get(item.category_id):
                ids = dict(id=number, image_id=self.image_number[item.image_id])
                annotations.append(record | ids | dict(category_id=category))
        images = [dict(id=n, height=height, width=width) for n, (height, width) in sizes.items()]
        categories = [dict(id=n, name=name) for n, name in enumerate(self._classes, 1)]
        return dict(info={}, images=images, categories=categories, annotations=annotations)


def _indexed(data_set: Record) -> COCO:
    coco = COCO()
    coco.dataset = data_set
    coco.createIndex()
    return coco
