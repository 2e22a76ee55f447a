"""How far AP moves by the chance of which images were scored."""

from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from swin_det.data.labels.identity import digest_of
from swin_det.evaluation.coco import Evaluation
from swin_det.evaluation.ranking import weighted_ap

RESAMPLES = 1000
FEWEST_IMAGES = 10  # with labels. Fewer hold too little of what other images would be like.
Interval = tuple[float, float]


class Estimate(NamedTuple):
    """A figure, and its value on each resampled set of images: NaN where that had no labels."""

    value: float
    resampled: np.ndarray  # [RESAMPLES]
    images: int  # that have labels
    lowest: float = 0  # that the figure could be

    @classmethod
    def mean_of(cls, estimates: Sequence["Estimate"]) -> "Estimate":
        values, resampled, images, _ = zip(*estimates, strict=True)
        return cls(float(np.mean(values)), np.mean(resampled, 0), min(images))

    def minus(self, other: "Estimate") -> "Estimate":
        """Return the paired difference. Both must be of the same images."""
        images = min(self.images, other.images)
        return Estimate(
            self.value - other.value, self.resampled - other.resampled, images, lowest=-1
        )

    @property
    def interval(self) -> Interval:
        """The middle 95% of the resampled values, moved so that their median is the figure.

        A resampled set has fewer distinct objects, and COCO's interpolation flatters those. With
        many rare classes, the plain percentiles would lie too high.
        """
        if self.images < FEWEST_IMAGES:
            return self.lowest, 1
        low, median, high = np.nanpercentile(self.resampled, [2.5, 50, 97.5]).tolist()
        if low == high and self.lowest == 0:  # all images score alike, so take the rule of three
            low, high = low - 3 / self.images, high + 3 / self.images
        return max(self.value - (median - low), self.lowest), min(self.value + (high - median), 1)


class Resampled(NamedTuple):
    images: str  # a digest; runs that share it were resampled alike
    labels: str  # a digest of the boxes and classes that were scored
    labelled_images: int
    ap: dict[str, Estimate]  # by kind, for those that have labels


def resample(evaluation: Evaluation) -> Resampled:
    """Score sets that are drawn with replacement from the evaluation's images.

    Images are put in order of their contents, so that every run on the same images draws the same
    sets, whatever their ids, names and order.
    """
    truth = evaluation.truth
    keys = [digest_of(image) if image.path else image.file_name for image in truth.images]
    weights = draw_weights(len(keys))[:, np.argsort(np.argsort(keys, kind="stable"))]
    labelled = len({item.image_id for item in truth.instances if not item.iscrowd})
    ap = {
        kind: Estimate(value, weighted_ap(rankings.values(), weights), labelled)
        for kind, rankings in evaluation.rankings.items()
        if (value := evaluation.metrics[f"{kind}_mAP"]) is not None
    }
    key_of = {image.id: key for image, key in zip(truth.images, keys, strict=True)}
    name_of = evaluation.class_of_id
    labels = [
        f"{key_of[item.image_id]} {name_of[item.category_id]} {[round(n) for n in item.bbox]}"
        for item in truth.instances
        if item.category_id in name_of
    ]
    return Resampled(_digest(keys), _digest(labels), labelled, ap)


def draw_weights(images: int) -> np.ndarray:
    """Return how often each image is drawn for each set: [RESAMPLES, images]."""
    random = np.random.RandomState(0)  # whose numbers, unlike a Generator's, no release changes
    weights = np.empty((RESAMPLES, images), np.uint8)
    for row in weights:
        row[:] = np.bincount(random.randint(images, size=images, dtype=np.int64), minlength=images)
    return weights


def _digest(lines: list[str]) -> str:
    return sha256("\n".join(sorted(lines)).encode(errors="replace")).hexdigest()
