"""Merge what several views of one image find, by score-weighted voting."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.objects import Detection

SAME_OBJECT_IOU = 0.55


class Vote(NamedTuple):
    """A detection in one view. Its mask waits for the other views at a bit for each pixel."""

    view: int
    box: np.ndarray  # [4]: left, top, right, bottom
    score: float
    label: int
    bits: np.ndarray | None
    extent: tuple[int, int, int, int]  # of the mask

    @classmethod
    def of(cls, item: Detection, view: int) -> "Vote":
        if item.mask is None:
            return cls(view, item.box, item.score, item.label, None, (0, 0, 0, 0))
        bits = np.packbits(item.mask.pixels)
        return cls(view, item.box, item.score, item.label, bits, item.mask.box)

    @property
    def place(self) -> np.ndarray:
        """Its box or, from a head such as SOLO's that gives empty ones, its mask's."""
        return self.box if (self.box[2:] > self.box[:2]).all() else np.array(self.extent)


def merge_votes(
    votes: Sequence[Vote], views: int, min_score: float = 0, limit: int | None = None
) -> list[Detection]:
    """Return the best objects. Each has the weighted mean of its votes' boxes and masks, and their
    mean score over all views, so that one which few views saw is less sure."""
    groups = [group for label in {v.label for v in votes} for group in _groups(votes, label)]
    scored = [(sum(vote.score for vote in group) / views, group) for group in groups]
    scored.sort(key=lambda pair: -pair[0])
    return [_merged(group, s) for s, group in scored[:limit] if np.float32(s) >= min_score]


def _groups(votes: Sequence[Vote], label: int) -> Iterator[list[Vote]]:
    """The best free vote gathers, from each other view, the best free one that overlaps it."""
    alike = sorted((vote for vote in votes if vote.label == label), key=lambda vote: -vote.score)
    boxes = np.array([vote.place for vote in alike], float)
    boxes[:, 2:] -= boxes[:, :2]
    views, is_free = np.array([vote.view for vote in alike]), np.ones(len(alike), bool)
    for index in range(len(alike)):
        if is_free[index]:
            is_near = rle.iou(boxes, boxes[index : index + 1], [False])[:, 0] >= SAME_OBJECT_IOU
            is_near[index] = True
            near = np.flatnonzero(is_near & is_free)
            chosen = near[np.unique(views[near], return_index=True)[1]]
            is_free[chosen] = False
            yield [alike[each] for each in chosen]


def _merged(group: list[Vote], score: float) -> Detection:
    weights = np.maximum([vote.score for vote in group], 1e-12)
    weights /= weights.sum()
    box = weights @ np.array([vote.box for vote in group], float)
    mask = None if group[0].bits is None else _voted_mask(group, weights)
    return Detection(box, score, group[0].label, mask)


def _voted_mask(group: list[Vote], weights: np.ndarray) -> CroppedMask:
    pairs = zip(group, weights, strict=True)
    drawn = [(vote, vote.bits, w) for vote, w in pairs if vote.bits is not None and vote.bits.size]
    extents = np.array([vote.extent for vote, *_ in drawn] or [(0, 0, 0, 0)])
    (x, y), (far_x, far_y) = extents[:, :2].min(0).tolist(), extents[:, 2:].max(0).tolist()
    share = np.zeros((far_y - y, far_x - x), np.float32)
    for vote, bits, weight in drawn:
        left, top, right, bottom = vote.extent
        region = share[top - y : bottom - y, left - x : right - x]
        pixels = np.unpackbits(bits, count=region.size).reshape(region.shape)
        np.add(region, np.float32(weight), out=region, where=pixels.view(bool))
    return CroppedMask.of(share >= 0.5, x, y)
