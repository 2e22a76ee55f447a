"""A detector's heads as graphs. They call the model's own layers; what lies between those in mmdet
decides by sizes and counts, which a trace would freeze. Each result ends in a spare box."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from swin_det.export.boxes import (
    Found,
    anchors_at,
    best_of,
    by_anchor,
    decoded,
    is_wide,
    suppressed,
)
from swin_det.export.exportable import has_score_factors, stages_of
from swin_det.export.onnx_ops import count_to, divide, sizes_of
from swin_det.export.pooling import pooled
from swin_det.plugin.box_head import ContextRoIHead

Levels = Sequence[Tensor]  # the neck's maps, each [1, C, h, w]


def proposals(model: Any, levels: Levels, limits: Tensor) -> Tensor:
    head, settings, by_level = model.rpn_head, model.test_cfg.rpn, []
    for level, (logits, deltas) in enumerate(zip(*head(levels), strict=True)):
        scores, best = best_of(by_anchor(logits, 1).reshape(-1), settings.get("nms_pre", -1))
        anchors = anchors_at(head.prior_generator, level, best, logits)
        groups = best * 0 + level
        by_level.append((anchors, by_anchor(deltas, 4)[best], scores, groups))
    anchors, deltas, scores, groups = map(torch.cat, zip(*by_level, strict=True))
    boxes = decoded(head.bbox_coder, anchors, deltas, limits)
    found = Found(boxes, scores.sigmoid(), groups)
    return suppressed(found, is_wide(boxes, settings), settings).boxes


def second_stage(
    model: Any, levels: Levels, boxes: Tensor, limits: Tensor, min_score: Tensor
) -> Found:
    """Each stage of a cascade refines the boxes of the last, and all vote on the class."""
    heads, votes = stages_of(model.roi_head.bbox_head), []
    count = sizes_of(boxes)[0]
    extractors = stages_of(model.roi_head.bbox_roi_extractor)
    for stage, (head, extractor) in enumerate(zip(heads, extractors, strict=True)):
        regions = boxes
        if isinstance(model.roi_head, ContextRoIHead):
            regions = model.roi_head.regions(stage, boxes)
        logits, deltas = head(pooled(extractor, levels, regions))
        votes.append(logits)
        classes = head.num_classes
        if head is not heads[-1]:
            if not head.reg_class_agnostic:
                likeliest = count_to(count) * classes + logits[:, :classes].argmax(1)
                deltas = deltas.reshape(-1, 4)[likeliest]
            boxes = decoded(head.bbox_coder, boxes, deltas, limits)
    scores = _mean(votes).softmax(1)[:, :classes].reshape(-1)  # [boxes·classes]
    index = count_to(count * classes)
    source, labels = divide(index, classes)
    deltas = deltas[source] if head.reg_class_agnostic else deltas.reshape(-1, 4)
    found = Found(decoded(head.bbox_coder, boxes[source], deltas, limits), scores, labels)
    return suppressed(found, (scores > min_score) & (source < count - 1), model.test_cfg.rcnn)


def mask_probabilities(model: Any, levels: Levels, found: Found) -> Tensor:
    """Return [N, 28, 28], each within its box."""
    roi_head, votes = model.roi_head, []
    extractors = stages_of(roi_head.mask_roi_extractor)
    for head, extractor in zip(stages_of(roi_head.mask_head), extractors, strict=True):
        logits = head(pooled(extractor, levels, found.boxes))  # [N, classes, 28, 28]
        channels, height, width = map(int, logits.shape[1:])
        index = count_to(sizes_of(logits)[0]) * channels
        if not head.class_agnostic:
            index = index + found.groups
        votes.append(logits.reshape(-1, height, width)[index].sigmoid())
    return _mean(votes)


def one_stage(
    model: Any, levels: Levels, limits: Tensor, min_score: Tensor, of_final_score: bool
) -> Found:
    """For RetinaNet's head and ATSS's, whose third map is a factor of the score. mmdet holds only
    the class's score to `min_score`, and `predict` the final one unless `min_score` is negative."""
    head, settings, by_level = model.bbox_head, model.test_cfg, []
    for level, (logits, deltas, *factors) in enumerate(zip(*head(levels), strict=True)):
        highest, best = best_of(by_anchor(logits, 1).reshape(-1), settings.get("nms_pre", -1))
        anchor, labels = divide(best, head.cls_out_channels)
        scores = class_scores = highest.sigmoid()
        for factor in factors:
            scores = scores * by_anchor(factor, 1).reshape(-1)[anchor].sigmoid()
        anchors = anchors_at(head.prior_generator, level, anchor, logits)
        by_level.append((anchors, by_anchor(deltas, 4)[anchor], scores, class_scores, labels))
    anchors, deltas, scores, class_scores, labels = map(torch.cat, zip(*by_level, strict=True))
    boxes = decoded(head.bbox_coder, anchors, deltas, limits)
    held = class_scores
    if of_final_score and has_score_factors(model):
        held, min_score = torch.where(min_score < 0, class_scores, scores), min_score.abs()
    passes = is_wide(boxes, settings) & (held > min_score)
    return suppressed(Found(boxes, scores, labels), passes, settings)


def _mean(votes: list[Tensor]) -> Tensor:
    return sum(votes[1:], votes[0]) / len(votes) if len(votes) > 1 else votes[0]
