"""The losses of mmdet's RoI heads. Faster and Mask R-CNN are cascades of one stage."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from swin_det.batched.packing import PackedBatch
from swin_det.batched.pyramid import Pyramid
from swin_det.batched.regression import box_loss, clip, decode
from swin_det.batched.sampling import Sample, class_weights, most_positives, sample_boxes, take
from swin_det.ops.constants import constant
from swin_det.ops.masked_norm import masked_batch_norm
from swin_det.ops.pooling import pool_masks
from swin_det.plugin.box_head import ContextRoIHead
from swin_det.plugin.mask_head import FewClassMaskHead

from mmdet.models import CascadeRoIHead
from mmdet.models.losses.cross_entropy_loss import cross_entropy


class Stage(NamedTuple):
    """One stage's parts, under mmdet's names. Those for masks may be None."""

    bbox_assigner: Any
    bbox_sampler: Any
    bbox_roi_extractor: Any
    bbox_head: Any
    mask_roi_extractor: Any
    mask_head: Any
    train_cfg: Any


def stages_of(roi_head: Any) -> list[Stage]:
    parts = [getattr(roi_head, name, None) for name in Stage._fields]
    if not isinstance(roi_head, CascadeRoIHead):
        return [Stage(*parts)]
    numbers = range(roi_head.num_stages)
    return [Stage(*(part[n] if part else None for part in parts)) for n in numbers]


def pyramid_for(roi_head: Any, levels: list[Tensor]) -> Pyramid:
    """Return those of the neck's maps that any stage pools from."""
    extractors = [
        e for s in stages_of(roi_head) for e in (s.bbox_roi_extractor, s.mask_roi_extractor)
    ]
    return Pyramid(levels[: max(each.num_inputs for each in extractors if each is not None)])


def roi_losses(
    roi_head: Any, levels: list[Tensor], boxes: Tensor, is_box: Tensor, batch: PackedBatch
) -> dict[str, Tensor]:
    """Return the losses for proposals [B, K, 4], of which `is_box` [B, K] tells the real ones."""
    stages = stages_of(roi_head)
    losses: dict[str, Tensor] = {}
    pyramid = pyramid_for(roi_head, levels)
    for number, stage in enumerate(stages):
        sample = sample_boxes(boxes, is_box, batch, stage.bbox_assigner, stage.bbox_sampler)
        outputs = box_outputs(roi_head, number, stage, pyramid, sample.boxes, sample.is_real)
        found, deltas = _box_losses(stage, *outputs, sample, batch)
        if stage.mask_head is not None:
            found["loss_mask"] = _mask_loss(stage, pyramid, sample, batch)
        if isinstance(roi_head, CascadeRoIHead):
            weight = roi_head.stage_loss_weights[number]
            found = {f"s{number}.{k}": v * weight if "loss" in k else v for k, v in found.items()}
        losses |= found
        if number + 1 < len(stages):
            moved = decode(sample.boxes, deltas.detach(), stage.bbox_head.bbox_coder)
            boxes, is_box = clip(moved, batch.image_sizes), sample.is_real & ~sample.is_labelled
    return losses


def _box_losses(
    stage: Stage, logits: Tensor, deltas: Tensor, sample: Sample, batch: PackedBatch
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the losses, and each box's deltas [B, S, 4] for its class or else its likeliest."""
    head, is_real = stage.bbox_head, sample.is_real.flatten()
    is_positive = sample.is_positive.flatten()
    labels = take(batch.labels, sample.objects).flatten().where(is_positive, head.num_classes)
    deltas = deltas_for(head, deltas, labels.where(is_positive, logits[:, :-1].argmax(1)))
    deltas, count = deltas.reshape_as(sample.boxes), is_real.sum().clamp(min=1)

    weights, by_class = class_weights(sample, stage.train_cfg).flatten(), head.loss_cls.class_weight
    if by_class is not None:
        by_class = constant(tuple(map(float, by_class)), logits.device)
    errors = cross_entropy(logits, labels, weights, avg_factor=count, class_weight=by_class)
    losses = dict(
        loss_cls=head.loss_cls.loss_weight * errors,
        acc=((logits.argmax(1) == labels) & is_real).sum() * 100 / count,
        loss_bbox=box_loss(head, deltas, sample, batch, count),
    )
    return losses, deltas


def box_outputs(
    roi_head: Any, number: int, stage: Stage, pyramid: Pyramid, boxes: Tensor, is_real: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a stage's logits [B·K, classes + 1] and deltas [B·K, 4·n] for boxes [B, K, 4]."""
    if isinstance(roi_head, ContextRoIHead):
        boxes = roi_head.regions(number, boxes.flatten(0, 1)).view_as(boxes)
    head, regions = stage.bbox_head, pyramid.regions(stage.bbox_roi_extractor, boxes)
    if any(map(trains_batch_norm, head.shared_convs)):
        rows = _convolved(head.shared_convs, regions, is_real.flatten()).flatten(1)
        for layer in head.shared_fcs:
            rows = head.relu(layer(rows))
        logits, deltas = head.fc_cls(rows), head.fc_reg(rows)
    else:
        logits, deltas = head(regions)
    return logits.float(), deltas.float()


def deltas_for(head: Any, deltas: Tensor, classes: Tensor) -> Tensor:
    """Return each box's deltas [K, 4] for one class [K], from a head's for all."""
    if head.reg_class_agnostic:
        return deltas
    return take(deltas.unflatten(1, (-1, 4)), classes[:, None])[:, 0]


def trains_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(each, _BatchNorm) and each.training for each in module.modules())


def _convolved(convs: Iterable[Any], maps: Tensor, is_real: Tensor) -> Tensor:
    """Apply `ConvModule`s to maps [K, C, h, w], and keep padding out of their statistics."""
    for module in convs:
        if trains_batch_norm(module):
            maps = module.activate(masked_batch_norm(module.conv(maps), is_real, module.norm))
        else:
            maps = module(maps)
    return maps


def _mask_loss(stage: Stage, pyramid: Pyramid, sample: Sample, batch: PackedBatch) -> Tensor:
    head, most = stage.mask_head, most_positives(stage.bbox_sampler)
    is_positive, objects = sample.is_positive[:, :most], sample.objects[:, :most]
    boxes = sample.boxes[:, :most].where(is_positive[..., None], 0.0)
    labels = take(batch.labels, objects).where(is_positive, 0).flatten()
    regions = pyramid.regions(stage.mask_roi_extractor, boxes)
    logits = mask_logits(head, regions, labels, is_positive.flatten())

    crops = take(batch.crops, objects).flatten(0, 1)
    sizes = batch.mask_sizes[:, None].expand(-1, boxes.shape[1], -1).flatten(0, 1)
    within = clip(boxes, batch.mask_sizes).flatten(0, 1)
    targets = pool_masks(batch.masks, crops, within, sizes, stage.train_cfg["mask_size"])
    if not stage.train_cfg.get("soft_mask_target"):
        targets = (targets >= 0.5).float()
    errors = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean((1, 2))
    counts = is_positive
    if isinstance(head, FewClassMaskHead):
        counts = counts & take(batch.has_mask, objects)
    mean = errors.where(counts.flatten(), 0.0).sum() / counts.sum().clamp(min=1)
    return head.loss_mask.loss_weight * mean


def mask_logits(head: Any, regions: Tensor, labels: Tensor, is_real: Tensor) -> Tensor:
    """Return each region's logits [K, h, w] for its own class, which spares all the others'."""
    maps = _convolved(head.convs, regions, is_real)
    if head.upsample is not None:
        maps = head.upsample(maps)
    if head.upsample_method == "deconv":
        maps = head.relu(maps)
    rows = torch.zeros_like(labels) if head.class_agnostic else labels
    weights = head.conv_logits.weight.flatten(1).index_select(0, rows)  # [K, C]
    logits = weights[:, None] @ maps.permute(0, 2, 3, 1).flatten(1, 2).transpose(1, 2)
    offsets = head.conv_logits.bias.index_select(0, rows)
    return logits.float().view(len(maps), *maps.shape[2:]) + offsets[:, None, None]
