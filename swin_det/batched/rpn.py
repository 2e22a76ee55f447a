"""The losses and the proposals of mmdet's `RPNHead`."""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swin_det.batched.packing import PackedBatch
from swin_det.batched.regression import box_loss, clip, decode
from swin_det.batched.sampling import class_weights, sample_boxes, take
from swin_det.ops.boxes import nms
from swin_det.ops.constants import constant

from mmdet.models.losses.cross_entropy_loss import binary_cross_entropy


class Anchors(NamedTuple):
    """The A anchors of all levels, finest first, with what the head predicts for each."""

    boxes: Tensor  # [A, 4]
    cells: Tensor  # [A, 2]: the corner of each one's cell, in the image's pixels
    logits: Tensor  # [B, A]
    deltas: Tensor  # [B, A, 4]
    counts: list[int]  # for each level


def predict_anchors(head: Any, levels: Sequence[Tensor]) -> Anchors:
    """Apply the head to the neck's maps [B, C, h, w]."""
    generator, device = head.prior_generator, levels[0].device
    boxes, cells = [], []
    for maps, (across, down), base in zip(
        levels, generator.strides, generator.base_anchors, strict=True
    ):
        x = torch.arange(0.0, maps.shape[3] * across, across, device=device)
        y = torch.arange(0.0, maps.shape[2] * down, down, device=device)
        shifts = torch.stack(torch.meshgrid(x, y, indexing="xy") * 2, -1).view(-1, 1, 4)
        boxes.append((shifts + constant(tuple(map(tuple, base.tolist())), device)).flatten(0, 1))
        cells.append(shifts[..., :2].expand(-1, len(base), -1).flatten(0, 1))
    logits, deltas = (
        torch.cat([maps.permute(0, 2, 3, 1).flatten(1) for maps in outputs], 1).float()
        for outputs in head(levels)
    )
    deltas, counts = deltas.unflatten(1, (-1, 4)), [len(each) for each in boxes]
    return Anchors(torch.cat(boxes), torch.cat(cells), logits, deltas, counts)


def rpn_losses(head: Any, anchors: Anchors, batch: PackedBatch) -> dict[str, Tensor]:
    is_valid = (anchors.cells < batch.padded_sizes[:, None]).all(2)  # [B, A]
    if (border := head.train_cfg["allowed_border"]) >= 0:
        near, far = anchors.boxes.chunk(2, 1)
        is_valid &= ((near >= -border) & (far < batch.image_sizes[:, None] + border)).all(2)
    boxes = anchors.boxes.expand(len(is_valid), -1, -1)
    sample = sample_boxes(boxes, is_valid, batch, head.assigner, head.sampler)

    # mmdet counts at least one positive and one negative in each image.
    positives, drawn = sample.is_positive.sum(1), sample.is_real.sum(1)
    count = (positives.clamp(min=1) + (drawn - positives).clamp(min=1)).sum()
    logits, weights = take(anchors.logits, sample.places), class_weights(sample, head.train_cfg)
    objectness = binary_cross_entropy(logits, sample.is_positive.float(), weights, avg_factor=count)
    return dict(
        loss_rpn_cls=head.loss_cls.loss_weight * objectness,
        loss_rpn_bbox=box_loss(head, take(anchors.deltas, sample.places), sample, batch, count),
    )


@torch.no_grad()
def propose(head: Any, anchors: Anchors, sizes: Tensor, cfg: Any) -> tuple[Tensor, Tensor]:
    """Return the proposals [B, K, 4] for images of these sizes [B, 2], and which are real."""
    shape = (len(sizes), len(anchors.counts), min(cfg["nms_pre"], max(anchors.counts)))
    logits = anchors.logits.new_full(shape, -inf)  # each level's best, and -inf for padding
    index, first = torch.zeros_like(logits, dtype=torch.int64), 0
    for level, of_level in enumerate(anchors.logits.split(anchors.counts, 1)):
        count = min(shape[2], of_level.shape[1])
        best, places = of_level.topk(count)
        logits[:, level, :count], index[:, level, :count] = best, first + places
        first += of_level.shape[1]

    logits, index = logits.flatten(1), index.flatten(1)
    boxes = clip(decode(anchors.boxes[index], take(anchors.deltas, index), head.bbox_coder), sizes)
    is_box = logits > -inf
    if (least := cfg.get("min_bbox_size", -1)) >= 0:
        is_box &= (boxes[..., 2:] - boxes[..., :2] > least).all(2)
    lists = boxes.reshape(-1, shape[2], 4), is_box.view(-1, shape[2])
    is_kept = nms(*lists, cfg["nms"]["iou_threshold"]).view_as(is_box)
    best, places = logits.where(is_kept, -inf).topk(min(cfg["max_per_img"], logits.shape[1]))
    return take(boxes, places), best > -inf
