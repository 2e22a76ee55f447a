"""mmdet's COCO metric over our reader."""

from pathlib import Path
from typing import Any

import numpy as np

from swin_det.data.annotations import read_annotations

from mmdet.datasets.api_wrappers import COCO
from mmdet.evaluation import CocoMetric
from mmdet.registry import METRICS

_DEFAULT_ITEMS = ("mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l")


@METRICS.register_module()
class NamedCocoMetric(CocoMetric):
    """Matches classes by name, as `NamedCocoDataset` does, and scores no detections as 0."""

    def __init__(self, ann_file: str, **options: Any) -> None:
        super().__init__(**options)
        self._annotations = read_annotations(Path(ann_file))
        self._coco_api = COCO()  # filled in once the classes are known

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        classes = self.dataset_meta["classes"]
        category_of_label = self._annotations.category_ids(classes)
        # pycocotools orders its per-class results by id, and mmdet reads them by label.
        self.cat_ids = sorted(category_of_label)
        relabel = np.searchsorted(self.cat_ids, category_of_label)
        results = [
            (truth, found | {"labels": relabel[found["labels"]]}) for truth, found in results
        ]

        self._coco_api.dataset = dict(
            info={},
            images=self._annotations.images,
            annotations=[dict(item) for item in self._annotations.instances],  # scoring edits them
            categories=[
                dict(id=category, name=name)
                for category, name in zip(category_of_label, classes, strict=True)
            ],
        )
        self._coco_api.createIndex()

        scores = super().compute_metrics(results)
        if self.format_only or any(len(found["labels"]) for _, found in results):
            return scores
        items = self.metric_items or _DEFAULT_ITEMS
        return {f"{kind}_{item}": 0.0 for kind in self.metrics for item in items}
