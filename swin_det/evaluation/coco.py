"""COCO's twelve figures and AP by class. They follow from the labels and detections alone."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property
from io import StringIO
from math import ceil

import numpy as np
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from swin_det.constants import COCO_MAX_DETECTIONS, SCORERS
from swin_det.data.geometry.masks import box_of, canvas_of, outline_of, to_rle
from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.instance_records import inside
from swin_det.data.values import Id, Record, as_name, id_order
from swin_det.errors import InputError, import_extra
from swin_det.evaluation import lvis
from swin_det.evaluation.matching import Row, match
from swin_det.evaluation.mistakes import Mistakes, find_mistakes
from swin_det.evaluation.ranking import Ranking
from swin_det.log import Notes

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
PREFIX, BY_CLASS = "coco/", "AP/"

Metrics = dict[str, float | None]  # None where the labels have nothing to score


@dataclass(frozen=True)
class Evaluation:
    truth: Annotations
    detections: list[Annotation]
    classes: tuple[str, ...]  # those of the labels, and then any that only the model has
    metrics: Metrics  # such as "bbox_mAP" and "segm_AP/balloon"
    rankings: dict[str, dict[int, Ranking]]  # by kind, and then by class
    notes: Notes

    @property
    def class_of_id(self) -> dict[Id, str]:
        """The names of the classes, by the truth's category ids."""
        return self.truth.class_of_id(self.classes)

    @cached_property
    def mistakes(self) -> Mistakes:
        return find_mistakes(self.truth, self.detections, self.classes)

    def rounded(self, prefix: str = "") -> Metrics:
        """Return the metrics to three decimals, as mmdet reports them."""
        return {prefix + key: value and round(value, 3) for key, value in self.metrics.items()}

    def by_image(self, min_score: float) -> dict[Id, list[Annotation]]:
        kept = [item for item in self.detections if item.score >= min_score]
        return replace(self.truth, instances=kept).by_image()


def score_detections(
    truth: Annotations,
    detections: list[Annotation],
    kinds: Sequence[str] = tuple(KINDS),
    scorer: str | None = None,
    max_detections: int | None = None,
    model_classes: Sequence[str] = (),
) -> Evaluation:
    """Score detections on every class of the labels.

    Args:
        truth: The labels.
        detections: They have the ids of `truth.category_ids(model_classes)`.
        kinds: The shapes that they have, of "bbox" and "segm". Masks count if the labels have any.
        scorer: A library to compute the figures, which are then the same.
        max_detections: The most that count of one class in one image. Default: `limit_of(truth)`.
        model_classes: These name the detections of classes that the labels lack, for the report.
    """
    notes, known = Notes(), set(truth.classes)
    classes = (*truth.classes, *(name for name in model_classes if as_name(name) not in known))
    if "segm" in kinds and truth.instances and not any(i.segmentation for i in truth.instances):
        kinds = ["bbox"]
        notes.warn(f"{truth.path} has no masks; scoring boxes alone.")
    if lvis.applies_to(truth):
        limit = max_detections or lvis.MAX_DETECTIONS
        detections = lvis.counted(detections, truth, limit, scorer)
        notes.info(lvis.describe_rule(limit))
    else:
        limit = max_detections or limit_of(truth)
        _describe_limit(truth, detections, limit, max_detections is None, notes)

    numbered, limits = Numbered(truth, detections, classes), [min(1, limit), min(10, limit), limit]
    if "segm" in kinds and (lacking := len(numbered.without_masks)):
        notes.info(f"Mask AP leaves out the {lacking} images whose labels are boxes alone.")
    metrics: Metrics = {}
    rankings = {}
    for kind in kinds:
        labels, found = numbered.labels(kind), numbered.detections(kind) if truth.instances else []
        ap, recall, rankings[kind] = match(
            labels, found, len(classes), limits, numbered.in_order_of_id
        )
        if scorer and labels:
            files = numbered.data_set(labels), numbered.data_set(found)
            ap, recall = _by_library(scorer, *files, kind, limits)
        figures = dict(zip(FIGURES, _summary(ap, recall), strict=True))
        figures |= {BY_CLASS + name: _mean(ap[:, n, 0]) for n, name in enumerate(truth.classes)}
        for group, names in lvis.frequency_groups(truth).items():
            figures[f"AP{group}"] = _mean(ap[:, np.isin(classes, names), 0])
        metrics |= {f"{kind}_{key}": value for key, value in figures.items()}
    return Evaluation(truth, detections, classes, metrics, rankings, notes)


def ap_by_class(
    numbered: "Numbered", classes: int, kind: str, ious: np.ndarray, limit: int
) -> list[float | None]:
    """Return the AP of the first classes, as the mean over other IoUs than COCO's."""
    rows = numbered.labels(kind), numbered.detections(kind)
    ap = match(*rows, classes, [limit], numbered.in_order_of_id, ious).ap
    return [_mean(ap[:, number, 0]) for number in range(classes)]


def limit_for(most_objects: int) -> int:
    """Return a limit on detections: COCO's if that holds the objects, and else one with room for
    false positives and for images that are more crowded still."""
    if most_objects <= COCO_MAX_DETECTIONS:
        return COCO_MAX_DETECTIONS
    return ceil(1.5 * most_objects / 100) * 100


def limit_of(labels: Annotations) -> int:
    """Return the most detections of one class that count in one image, for these labels."""
    return limit_for(_most_of_a_class(labels.instances))


def scoring_limit(labels: Sequence[Annotations], asked: int | None, tile: int | None) -> int | None:
    """Return the scores' limit under `--max-detections`. With tiles, the flag is for one tile."""
    return max([asked, *map(limit_of, labels)]) if asked and tile else asked


def _most_of_a_class(items: list[Annotation]) -> int:
    counts = Counter((item.image_id, item.category_id) for item in items if not item.iscrowd)
    return max(counts.values(), default=0)


def _describe_limit(
    truth: Annotations, detections: list[Annotation], limit: int, is_own: bool, notes: Notes
) -> None:
    labelled, detected = _most_of_a_class(truth.instances), _most_of_a_class(detections)
    counted = f"scores count at most {limit} detections of a class in one image"
    if truth.instances and (needed := max(labelled, detected)) > limit:
        notes.warn(
            f"The {counted}, but there are up to {detected}, for {labelled} objects. Count all "
            f"with --max-detections {needed}."
        )
    elif is_own and limit != COCO_MAX_DETECTIONS:
        notes.info(
            f"An image has {labelled} objects of one class, so the {counted}. "
            f"--max-detections {COCO_MAX_DETECTIONS} gives COCO's limit."
        )


def _mean(values: np.ndarray) -> float | None:
    return float(values[values > -1].mean()) if (values > -1).any() else None


def _summary(ap: np.ndarray, recall: np.ndarray) -> list[float | None]:
    """Return the twelve figures from those of `Matched`."""
    parts = [ap[..., 0], ap[0, :, 0], ap[5, :, 0], *(ap[..., area] for area in (1, 2, 3))]
    parts += [recall[..., 0, limit] for limit in (0, 1, 2)]
    parts += [recall[..., area, -1] for area in (1, 2, 3)]
    return list(map(_mean, parts))


def require_scorer(name: str | None) -> None:
    if name not in (None, *SCORERS):
        raise InputError(f"The scorer is one of {', '.join(SCORERS)}, not {name!r}.")
    if name == "hotcoco":
        import_extra("hotcoco", "hotcoco")


def _by_library(
    name: str, labels: Record, found: Record, kind: str, limits: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    index, evaluator = _indexed, COCOeval
    if name == "hotcoco":
        index, evaluator = (hotcoco := import_extra("hotcoco", "hotcoco")).COCO, hotcoco.COCOeval
    with redirect_stdout(StringIO()):
        run = evaluator(index(labels), index(found), kind)
        run.params.maxDets = limits
        run.evaluate()
        run.accumulate()
    return np.asarray(run.eval["precision"])[..., -1].mean(1), np.asarray(run.eval["recall"])


class Numbered:
    """Labels and detections as a scorer needs them: with distinct whole ids, none of them the 0
    that pycocotools takes for "unmatched"."""

    def __init__(self, truth: Annotations, found: list[Annotation], classes: Sequence[str]) -> None:
        self._truth, self._found, self._classes = truth, found, classes
        self._images = {image.id: image for image in truth.images}
        # In order of id, which is how pycocotools breaks ties in score.
        self.image_number = {key: n for n, key in enumerate(sorted(self._images, key=id_order), 1)}
        self.in_order_of_id = np.argsort([self.image_number[image.id] for image in truth.images])
        with_masks = {item.image_id for item in truth.instances if item.segmentation}
        self.without_masks = {item.image_id for item in truth.instances} - with_masks
        self._class_number = {key: n for n, key in enumerate(truth.category_ids(classes), 1)}
        self._sizes = self._canvas_sizes()

    def labels(self, kind: str) -> list[Row]:
        rows = []
        for ids, item in self._numbered(self._truth.instances):
            row = Row(*ids, item.area, item.iscrowd, 1.0, item.bbox)
            if kind == "segm":  # like a crowd, a label with no mask is neither missed nor wrong
                is_crowd = item.iscrowd if item.segmentation else 1
                row = row._replace(iscrowd=is_crowd, segmentation=self._rle(item))
            rows.append(row)
        return rows

    def detections(self, kind: str) -> list[Row]:
        rows = []
        for ids, item in self._numbered(self._found):
            image = self._images[item.image_id]
            is_excused = self._classes[ids[2] - 1] in image.partly_labelled
            if kind == "bbox":
                box = item.bbox or box_of(item.segmentation or [])
                box = inside(box, image) if image.has_clipped_boxes else box
                rows.append(Row(*ids, box[2] * box[3], 0, item.score, box, None, is_excused))
            elif item.segmentation and image.id not in self.without_masks:
                mask = self._rle(item)
                score = item.score if item.mask_score is None else item.mask_score
                area = float(rle.area(mask))
                rows.append(Row(*ids, area, 0, score, box_of(mask), mask, is_excused))
        return rows

    def _numbered(
        self, items: list[Annotation]
    ) -> Iterator[tuple[tuple[int, int, int], Annotation]]:
        for number, item in enumerate(items, 1):
            if category := self._class_number.get(item.category_id):
                yield (number, self.image_number[item.image_id], category), item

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

    def data_set(self, rows: list[Row]) -> Record:
        """Return the contents of a COCO file."""
        sizes = {number: self._sizes[key] for key, number in self.image_number.items()}
        annotations = [{k: v for k, v in row._asdict().items() if v is not None} for row in rows]
        images = [dict(id=n, height=height, width=width) for n, (height, width) in sizes.items()]
        categories = [dict(id=n, name=name) for n, name in enumerate(self._classes, 1)]
        return dict(info={}, images=images, categories=categories, annotations=annotations)


def _indexed(data_set: Record) -> COCO:
    coco = COCO()
    coco.dataset = data_set
    coco.createIndex()
    return coco
