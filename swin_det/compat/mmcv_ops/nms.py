"""NMS, its groups, and soft-NMS."""

import numpy as np
import torch
import torchvision
from scipy.sparse import csr_array
from torch import Tensor

from swin_det.compat.mmcv_ops.common import at_least_fp32

_LINEAR, _GAUSSIAN = 1, 2
_BOXES_AT_ONCE = 64
_TINY = np.finfo(np.float32).tiny


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """Boxes [K, 4] and scores [K] to the kept indices, best first."""
    boxes = at_least_fp32(boxes)
    if offset:  # the far corner is then inside the box
        boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
    return torchvision.ops.nms(boxes, scores.to(boxes.dtype), iou_threshold)


def nms_match(detections: Tensor, iou_threshold: float) -> list[list[int]]:
    """Boxes with scores [K, 5] to groups: a kept box, then those that it suppresses, best first."""
    left, groups = detections[:, 4].argsort(descending=True, stable=True), []
    while len(left):
        boxes = at_least_fp32(detections[left, :4])
        is_member = torchvision.ops.box_iou(boxes[:1], boxes)[0] >= iou_threshold
        is_member[0] = True  # a box with no area overlaps not even itself
        groups.append(left[is_member].tolist())
        left = left[~is_member]
    return groups


def softnms(
    boxes: Tensor,  # [K, 4]; mmcv brings all three to the CPU
    scores: Tensor,  # [K]
    detections: Tensor,  # [K, 5]; the first rows get the kept boxes and their lowered scores
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """The kept indices, best first."""
    corners = at_least_fp32(boxes.detach()).numpy().T.copy()  # [4, K]
    corners[2:] += offset
    overlaps = _overlaps(corners, 0 if method == _GAUSSIAN else iou_threshold)
    iou, starts, neighbours = (
        overlaps.data,
        overlaps.indptr.tolist(),
        overlaps.indices.astype(np.intp),
    )
    factors = np.exp(-(iou**2) / sigma) if method == _GAUSSIAN else (1 - iou) * (method == _LINEAR)
    factors = np.maximum(factors, _TINY)  # so that -inf stays -inf
    left = at_least_fp32(scores.detach()).numpy().copy()  # a box that has been kept gets -inf
    kept: list[int] = []
    kept_scores = []
    for _ in range(len(left)):
        best = int(left.argmax())
        if kept and not left[best] >= min_score:
            break
        kept.append(best)
        kept_scores.append(left[best])
        left[best] = -np.inf
        if starts[best] < starts[best + 1]:
            edges = slice(starts[best], starts[best + 1])
            left[neighbours[edges]] *= factors[edges]
    indices = torch.from_numpy(np.array(kept, np.int64))
    detections[: len(kept), :4] = boxes[indices]
    detections[: len(kept), 4] = torch.from_numpy(np.array(kept_scores))
    return indices


def _overlaps(corners: np.ndarray, min_iou: float) -> csr_array:
    """The IoU [K, K] of the pairs that overlap by at least `min_iou`.

    In order of left edge, a box can touch only the next few. mmcv moves each class's boxes clear of
    the others', so those are never compared.
    """
    order = corners[0].argsort()
    left, top, right, bottom = corners[:, order]
    areas, ends = (right - left) * (bottom - top), left.searchsorted(right)
    found = [(order[:0], order[:0], areas[:0])]
    for start in range(0, len(order), _BOXES_AT_ONCE):
        ones = np.s_[start : start + _BOXES_AT_ONCE, None]
        others = slice(start, ends[ones].max())
        heights = np.minimum(bottom[ones], bottom[others]) - np.maximum(top[ones], top[others])
        one, other = np.divmod(np.flatnonzero(np.triu(heights > 0, 1)), heights.shape[1] or 1)
        heights, one, other = heights[one, other], one + start, other + start
        shared = heights * (np.minimum(right[one], right[other]) - left[other])
        iou = shared / np.maximum(areas[one] + areas[other] - shared, _TINY)
        kept = (shared > 0) & (iou >= min_iou)
        found.append((order[one[kept]], order[other[kept]], iou[kept]))
    one, other, iou = map(np.concatenate, zip(*found, strict=True))
    half = csr_array((iou, (one, other)), shape=(len(order),) * 2)
    return half + half.T
