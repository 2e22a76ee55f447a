"""Test-time augmentation: predict on mirrored and rescaled views of an image, and merge them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from swin_det.choices import Flip, View
from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.objects import Detection
from swin_det.data.geometry.voting import Vote, merge_votes
from swin_det.inference.base import Options, within_limit
from swin_det.inference.detections import Detections, rows_of

if TYPE_CHECKING:
    from swin_det.inference.torch_predictor.predictor import TorchPredictor

# A view in which an object falls short of the user's minimum score still votes on it.
_LOWEST_VOTE = 0.05


class AugmentedPredictor:
    """Runs another predictor on one view at a time, so it needs the memory of the largest."""

    def __init__(self, predictor: "TorchPredictor", views: Sequence[View]) -> None:
        self._predictor = predictor
        resized = [(predictor.with_resizing(view.resizing), view.flips) for view in views]
        self._views = [(each, flip) for each, flips in resized for flip in flips]
        self.classes, self.has_masks = predictor.classes, predictor.has_masks
        self.nms_iou: float | None = None  # the merged boxes have been through no NMS

    def check(self, options: Options) -> None:
        self._predictor.check(options)

    def predict(self, images: Sequence[np.ndarray], options: Options) -> list[Detections]:
        found = [self._predict_one(image, options) for image in images]
        return within_limit(found, options, *self._predictor.limit(options))

    def _predict_one(self, image: np.ndarray, options: Options) -> Detections:
        score = None if options.score is None else min(options.score, _LOWEST_VOTE)
        for_a_view, size = replace(options, score=score, warns_of_limit=False), image.shape[:2]
        votes = []
        for number, (predictor, flip) in enumerate(self._views):
            view = np.ascontiguousarray(np.flip(image, flip))
            votes += [
                Vote.of(_mirrored(item, flip, size), number)
                for item in rows_of(predictor.predict([view], for_a_view)[0])
            ]
        limit, _ = self._predictor.limit(options)
        merged = merge_votes(votes, len(self._views), options.score or 0, limit)
        return Detections.of(merged, self.classes, (size[0], size[1]), self.has_masks)


def _mirrored(item: Detection, flip: Flip, size: tuple[int, ...]) -> Detection:
    mask = item.mask
    if mask is not None and mask.pixels.size:
        left, top, *_ = _mirrored_box(np.array(mask.box), flip, size).tolist()
        mask = CroppedMask(np.flip(mask.pixels, flip), left, top)
    return item._replace(box=_mirrored_box(item.box, flip, size), mask=mask)


def _mirrored_box(box: np.ndarray, flip: Flip, size: tuple[int, ...]) -> np.ndarray:
    corners = box.reshape(2, 2).copy()  # [near or far, x or y]
    for axis in flip:
        corners[:, 1 - axis] = size[axis] - corners[::-1, 1 - axis]
    return corners.ravel()
