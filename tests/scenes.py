"""Random labels, and the detections of a detector that makes every kind of mistake."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from swin_det.data.geometry.masks import outline_of
from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations
from swin_det.data.media.images import ImageRecord
from swin_det.evaluation.coco import score_detections

SIDE = 200


def scenes(seed, images, classes=3, objects=3, crowds=0.0, jitter=0.08, false=1):
    """Return labels and detections. Images are independent, and some are harder than others."""
    random, labels, found = np.random.default_rng(seed), [], []

    def anywhere(image):
        box = [*random.uniform(0, 130, 2).tolist(), *random.uniform(20, 70, 2).tolist()]
        return Annotation(image, int(random.integers(classes)) + 1, box, outline_of(box))

    for image in range(1, images + 1):
        hardness = random.uniform(0.3, 1.7)
        for _ in range(random.poisson(objects)):
            label = anywhere(image)
            label.area, label.iscrowd = np.prod(label.bbox[2:]), int(random.random() < crowds)
            labels.append(label)
            for _ in range(random.choice(3, p=[0.1, 0.7, 0.2])):
                error = random.normal(0, jitter * hardness * random.choice([1, 1, 1, 4]), 4)
                box = np.abs(label.bbox + error * (label.bbox[2:] * 2)).tolist()
                kind = anywhere(image) if random.random() < 0.1 else label
                score = random.uniform(0.2, 1) / (1 + np.abs(error).sum())
                found.append(Annotation(image, kind.category_id, box, outline_of(box), score=score))
        for _ in range(random.poisson(false)):
            found.append(replace(anywhere(image), score=random.uniform(0.05, 0.6)))
    records = [ImageRecord(n, f"{n}.png", SIDE, SIDE) for n in range(1, images + 1)]
    names = {n: f"class {n}" for n in range(1, classes + 1)}
    return Annotations(Path("scenes.json"), records, labels, names, names, []), found


def evaluated(truth, found, kinds=("bbox",), scorer=None):
    return score_detections(truth, found, kinds, scorer)
