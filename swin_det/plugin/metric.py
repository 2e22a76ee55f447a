"""mmdet's COCO metric over our reader and scorer."""

import logging
from collections.abc import Mapping, Sequence
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.evaluator import Evaluator
from mmengine.logging import print_log

from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations, read_annotations
from swin_det.data.labels.configured import read_union
from swin_det.data.values import Record
from swin_det.evaluation import coco
from swin_det.evaluation.coco import BY_CLASS, FIGURES, KINDS, Evaluation, Metrics
from swin_det.log import Notes
from swin_det.reporting.detection_files import write_one_kind

from mmdet.datasets.api_wrappers import COCO
from mmdet.evaluation import CocoMetric
from mmdet.registry import METRICS


def is_standard_coco(options: Mapping[str, Any]) -> bool:
    """Whether the metric's options ask for COCO's own protocol."""
    kinds = options.get("metric", "bbox")
    return (
        set([kinds] if isinstance(kinds, str) else kinds) <= KINDS.keys()
        and set(options.get("metric_items") or ()) <= FIGURES.keys()
        and not any(options.get(key) is not None for key in ("iou_thrs", "proposal_nums"))
        and not options.get("format_only")
    )


def evaluation_of(evaluator: Evaluator) -> Evaluation | None:
    return next((m.evaluation for m in evaluator.metrics if isinstance(m, NamedCocoMetric)), None)


@METRICS.register_module()
class NamedCocoMetric(CocoMetric):
    """Matches classes by name, as `NamedCocoDataset` does, scores no detections as 0, and gives
    None for a figure that has no labels. `photos` is the image folder, for sizes and pictures.
    `annotations` is the file's contents, where the caller has read it already. With
    `shares_loader`, it leaves the images of other files to their own metrics. `sets` and
    `split_file` are as in `NamedCocoDataset`."""

    metrics: list[str]
    iou_thrs: np.ndarray
    outfile_prefix: str | None
    classwise: bool

    def __init__(
        self,
        ann_file: str,
        photos: str | None = None,
        scorer: str | None = None,
        *,
        max_detections: int | None = None,
        annotations: Annotations | None = None,
        shares_loader: bool = False,
        sets: Sequence[Any] | None = None,
        split_file: str | None = None,
        **options: Any,
    ) -> None:
        # "gpu" gathers through the process group; "cpu" needs a folder that all machines share.
        super().__init__(**{"collect_device": "gpu"} | options)
        coco.require_scorer(scorer)
        self._scorer, self._limit, self._shares_loader = scorer, max_detections, shares_loader
        image_folder = Path(photos) if photos else None
        if sets and annotations is None:
            annotations = read_union(sets, split_file)
        self._annotations = annotations or read_annotations(Path(ann_file), image_folder)
        self._told = Notes()
        self._coco_api = COCO()  # or mmdet would look for the truth in each sample
        self.iou_thrs = np.atleast_1d(self.iou_thrs)  # pycocotools fails on a list
        self._is_standard = is_standard_coco(options)
        self.evaluation: Evaluation | None = None  # the latest, on the first process
        has_boxes_only = self._annotations.instances and not self._annotations.has_masks
        if "segm" in self.metrics and has_boxes_only and not self.format_only:
            self.metrics = [kind for kind in self.metrics if kind != "segm"] or ["bbox"]
            print_log(f"{ann_file} has no masks; scoring boxes alone.", "current", logging.WARNING)

    def process(self, data_batch: Any, data_samples: Sequence[Any]) -> None:
        for sample in data_samples:
            super().process(data_batch, [sample])
            self.results[-1][1]["img_path"] = sample.get("img_path")

    def compute_metrics(self, results: list[Any]) -> Metrics:
        if self._shares_loader:  # ids alone would not do, as every file counts from 1
            own = {(image.id, image.path or None) for image in self._annotations.images}
            keyed = {(pair[1]["img_id"], pair[1]["img_path"]): pair for pair in results}
            results = [pair for key, pair in keyed.items() if key in own]
        classes = self.dataset_meta["classes"]
        truth = self._annotations.only({found["img_id"] for _, found in results})
        detections = [item for _, found in results for item in self._detections(found)]
        numbers = [item for item in detections if isfinite(sum(item.bbox) + item.score)]
        if lost := len(detections) - len(numbers):
            message = (
                f"{lost} detections have a box or score that is not a number, and are left out."
            )
            print_log(message, "current", logging.WARNING)
        detections = numbers
        if self.outfile_prefix is not None:
            for kind in KINDS if "masks" in results[0][1] else ["bbox"]:
                path = Path(f"{self.outfile_prefix}.{kind}.json")
                write_one_kind(truth, detections, classes, kind, path)
        if self.format_only:
            return {}
        if not self._is_standard:
            return self._score_as_mmdet(truth, detections, results)

        self.evaluation = coco.score_detections(
            truth, detections, self.metrics, self._scorer, self._limit, classes
        )
        for level, text in self.evaluation.notes if self.evaluation.notes != self._told else ():
            print_log(text, "current", level)
        scores, self._told = self.evaluation.rounded(), self.evaluation.notes
        last = f"{self.metrics[-1]}_{BY_CLASS}"
        by_class = {f"{name}_precision": scores[last + name] for name in truth.classes}
        if self.metric_items:
            keys = [f"{kind}_{item}" for kind in self.metrics for item in self.metric_items]
            scores = {key: scores[key] for key in keys}
        return scores | by_class if self.classwise else scores

    def _detections(self, found: Record) -> list[Annotation]:
        category_ids = self._annotations.category_ids(self.dataset_meta["classes"])
        return [
            Annotation(
                image_id=found["img_id"],
                category_id=category_ids[label],
                bbox=self.xyxy2xywh(found["bboxes"][index]),
                segmentation=found["masks"][index] if "masks" in found else None,
                score=float(found["scores"][index]),
                mask_score=float(found["mask_scores"][index]) if "mask_scores" in found else None,
            )
            for index, label in enumerate(found["labels"])
        ]

    def _score_as_mmdet(
        self, truth: Annotations, detections: list[Annotation], results: list[Any]
    ) -> Metrics:
        """For its options beyond COCO's protocol: proposals, and other thresholds."""
        numbered = coco.Numbered(truth, detections, classes := self.dataset_meta["classes"])
        self._coco_api = COCO()
        labels = numbered.labels("segm" if "segm" in self.metrics else "bbox")
        self._coco_api.dataset = numbered.data_set(labels)
        self._coco_api.createIndex()
        self.cat_ids, self.img_ids = self._coco_api.get_cat_ids(), self._coco_api.get_img_ids()
        results = [(t, f | {"img_id": numbered.image_number[f["img_id"]]}) for t, f in results]
        options = self.outfile_prefix, self.classwise
        self.outfile_prefix, self.classwise = None, False  # its table needs COCO's ten IoUs
        try:
            scores = super().compute_metrics(results)
        finally:
            self.outfile_prefix, self.classwise = options
        scores = {key: None if v < 0 or np.isnan(v) else v for key, v in scores.items()}
        scores = scores or {f"{kind}_mAP": 0.0 for kind in self.metrics}  # nothing was detected
        for kind in (kind for kind in self.metrics if kind in KINDS and self.classwise):
            by_class = coco.ap_by_class(
                numbered, len(classes), kind, self.iou_thrs, max(self.proposal_nums)
            )
            for name, value in zip(classes, by_class, strict=True):
                scores[f"{kind}_{BY_CLASS}{name}"] = scores[f"{name}_precision"] = value and round(
                    value, 3
                )
        return scores
