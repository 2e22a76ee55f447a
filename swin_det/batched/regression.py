"""mmdet's `DeltaXYWHBBoxCoder` and its box losses, with no copy from the host."""

from math import log
from typing import Any

import torch
from torch import Tensor

from swin_det.batched.packing import PackedBatch
from swin_det.batched.sampling import Sample, take
from swin_det.ops.boxes import overlap
from swin_det.ops.constants import constant

from mmdet.models.losses import GIoULoss, SmoothL1Loss
from mmdet.models.losses.smooth_l1_loss import l1_loss, smooth_l1_loss
from mmdet.models.losses.utils import weight_reduce_loss

_MAX_LOG_GROWTH = log(1000 / 16)  # mmdet's default


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    near, far = boxes.chunk(2, -1)
    return (near + far) * 0.5, far - near


def _means_and_stds(coder: Any, device: torch.device) -> tuple[Tensor, ...]:
    return constant(
        (tuple(map(float, coder.means)), tuple(map(float, coder.stds))), device
    ).unbind()


def encode(boxes: Tensor, targets: Tensor, coder: Any) -> Tensor:
    """Return the deltas [..., 4] that turn the boxes into the targets."""
    (centres, sides), (to_centres, to_sides) = map(_centres_and_sides, (boxes, targets))
    means, stds = _means_and_stds(coder, boxes.device)
    return (
        torch.cat([(to_centres - centres) / sides, (to_sides / sides).log()], -1) - means
    ) / stds


def decode(boxes: Tensor, deltas: Tensor, coder: Any) -> Tensor:
    """Return the boxes [..., 4], moved by the deltas."""
    centres, sides = _centres_and_sides(boxes)
    means, stds = _means_and_stds(coder, boxes.device)
    moves, growths = (deltas * stds + means).chunk(2, -1)
    centres = centres + sides * moves
    halves = sides * growths.clamp(-_MAX_LOG_GROWTH, _MAX_LOG_GROWTH).exp() * 0.5
    return torch.cat([centres - halves, centres + halves], -1)


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip boxes [B, K, 4] to their images' sizes [B, 2]. A NaN, which no kernel takes, gives 0."""
    corners = boxes.nan_to_num().unflatten(2, (2, 2)).clamp(min=0)
    return torch.minimum(corners, sizes[:, None, None]).flatten(2)


def box_loss(
    head: Any, deltas: Tensor, sample: Sample, batch: PackedBatch, count: Tensor
) -> Tensor:
    """Return a head's `loss_bbox` for its deltas [B, S, 4], as a mean over `count` boxes."""
    found, wanted = deltas, take(batch.boxes, sample.objects)
    if head.reg_decoded_bbox:
        found = decode(sample.boxes, deltas, head.bbox_coder)
    else:
        wanted = encode(sample.boxes, wanted, head.bbox_coder)
    counts = sample.is_positive[..., None]
    found, wanted, loss = found.where(counts, 0.0), wanted.where(counts, 0.0), head.loss_bbox
    if isinstance(loss, GIoULoss):
        errors = 1 - _generalized_iou(found, wanted, loss.eps)
        mean = weight_reduce_loss(errors, sample.is_positive, avg_factor=count)
    elif isinstance(loss, SmoothL1Loss):
        mean = smooth_l1_loss(found, wanted, avg_factor=count, beta=loss.beta)
    else:
        mean = l1_loss(found, wanted, avg_factor=count)
    return loss.loss_weight * mean


def _generalized_iou(ones: Tensor, others: Tensor, eps: float) -> Tensor:
    shared, union = overlap(ones, others)
    near, far = ones[..., :2].minimum(others[..., :2]), ones[..., 2:].maximum(others[..., 2:])
    width, height = (far - near).clamp(min=0).unbind(-1)
    union, hull = union.clamp(min=eps), (width * height).clamp(min=eps)
    return shared / union - (hull - union) / hull
