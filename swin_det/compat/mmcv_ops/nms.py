"""NMS and soft-NMS."""

import numpy as np
import torch
import torchvision
from torch import Tensor

from swin_det.compat.mmcv_ops.common import at_least_fp32

_LINEAR, _GAUSSIAN = 1, 2


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """Boxes [K, 4] and scores [K] to the kept indices, best first."""
    boxes = at_least_fp32(boxes)
    if offset:  # the far corner is then inside the box
        boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
    return torchvision.ops.nms(boxes, scores.to(boxes.dtype), iou_threshold)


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
    areas = (corners[2:] - corners[:2]).prod(0)
    left, left_scores = np.arange(len(boxes)), at_least_fp32(scores.detach()).numpy()
    kept, kept_scores = [], []
    while len(left):
        place = left_scores.argmax()
        kept.append(best := left[place])
        kept_scores.append(left_scores[place])
        others, box = corners[:, left], corners[:, best, None]
        shared = (np.minimum(others[2:], box[2:]) - np.maximum(others[:2], box[:2])).clip(0).prod(0)
        overlap = shared / np.maximum(areas[left] + areas[best] - shared, np.finfo(np.float32).tiny)
        if method == _GAUSSIAN:
            left_scores = left_scores * np.exp(-(overlap**2) / sigma)
        else:
            factor = 1 - overlap if method == _LINEAR else 0
            left_scores = np.where(overlap >= iou_threshold, left_scores * factor, left_scores)
        stays = (left_scores >= min_score) & (left != best)
        left, left_scores = left[stays], left_scores[stays]
    indices = torch.tensor(kept, dtype=torch.long)
    detections[: len(kept), :4] = boxes[indices]
    detections[: len(kept), 4] = torch.tensor(kept_scores)
    return indices
