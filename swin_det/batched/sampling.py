"""mmdet's `MaxIoUAssigner` and `RandomSampler`, for padded lists of boxes."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.batched.packing import PackedBatch
from swin_det.ops.assigning import assign


class Sample(NamedTuple):
    """The S boxes drawn from each image. Positives come first, then negatives, then padding."""

    places: Tensor  # [B, S], among the candidates
    boxes: Tensor  # [B, S, 4], and 0 for padding
    objects: Tensor  # [B, S]: the index of each positive's object
    is_positive: Tensor  # [B, S]
    is_real: Tensor  # [B, S]: whether it is no padding
    is_labelled: Tensor  # [B, S]: whether it is an object's own box, added to the candidates


def take(values: Tensor, index: Tensor) -> Tensor:
    """Return values [B, N] or [B, N, D] at each image's own indices [B, K]."""
    if values.ndim == 3:
        index = index[..., None].expand(-1, -1, values.shape[2])
    return values.gather(1, index)


def most_positives(sampler: Any) -> int:
    return int(sampler.num * sampler.pos_fraction)


@torch.no_grad()
def sample_boxes(
    boxes: Tensor, is_box: Tensor, batch: PackedBatch, assigner: Any, sampler: Any
) -> Sample:
    """Assign boxes [B, N, 4] to the batch's objects, and draw the ones to learn from."""
    is_object = batch.labels >= 0
    _, objects, is_positive, is_negative = assign(
        boxes, is_box, batch.boxes, is_object.sum(1), assigner
    )
    added = is_object.shape[1] if sampler.add_gt_as_proposals else 0
    if added:
        themselves = torch.arange(added, device=boxes.device).expand_as(is_object)
        boxes, objects = torch.cat([batch.boxes, boxes], 1), torch.cat([themselves, objects], 1)
        is_positive = torch.cat([is_object, is_positive], 1)
        is_negative = F.pad(is_negative, (added, 0))
    index, is_positive, is_real = draw(is_positive, is_negative, sampler)
    drawn = take(boxes, index).where(is_real[..., None], 0.0)
    return Sample(index, drawn, take(objects, index), is_positive, is_real, index < added)


def draw(is_positive: Tensor, is_negative: Tensor, sampler: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Draw from candidates [B, N]. Return their indices [B, S], and which are positive and real."""
    length, device = is_positive.shape[1], is_positive.device
    size, most = min(sampler.num, length), min(most_positives(sampler), length)
    lots = torch.rand(is_positive.shape, device=device)
    positive_lots, positives = lots.where(is_positive, -1.0).topk(most)
    negative_lots, negatives = lots.where(is_negative, -1.0).topk(size)

    found = (positive_lots >= 0).sum(1, keepdim=True)
    slots = torch.arange(size, device=device)
    ranks = slots - found  # among the negatives, which follow the last positive
    places = torch.where(ranks < 0, slots, most + ranks)
    is_real = torch.cat([positive_lots, negative_lots], 1).gather(1, places) >= 0
    if sampler.neg_pos_ub >= 0:
        is_real &= ranks < (found.clamp(min=1).double() * sampler.neg_pos_ub).floor()
    return torch.cat([positives, negatives], 1).gather(1, places), ranks < 0, is_real


def class_weights(sample: Sample, train_cfg: Any) -> Tensor:
    """Return each box's weight [B, S] in the classification loss."""
    weights = sample.is_real.float()
    if train_cfg["pos_weight"] > 0:
        return weights.masked_fill(sample.is_positive, train_cfg["pos_weight"])
    return weights
