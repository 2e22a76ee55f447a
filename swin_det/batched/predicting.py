"""A whole R-CNN's detections and masks, from packed images."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from swin_det.batched.detector import normalized
from swin_det.batched.packing import PackedImages
from swin_det.batched.pyramid import Pyramid
from swin_det.batched.regression import clip, decode
from swin_det.batched.rpn import predict_anchors, propose
from swin_det.batched.sampling import take
from swin_det.batched.stages import (
    box_outputs,
    deltas_for,
    mask_logits,
    pyramid_for,
    stages_of,
)
from swin_det.models.bypass import staying_channels_last
from swin_det.ops.boxes import nms


class TestSettings(NamedTuple):
    """The `test_cfg` of the RPN and that of the RoI head."""

    rpn: Any
    rcnn: Any


class Found(NamedTuple):
    """One image's K objects, best first."""

    boxes: Tensor  # [K, 4], in the input's pixels
    scores: Tensor  # [K]
    labels: Tensor  # [K]
    masks: Tensor  # [K, side, side]: the chance that each cell of a box is inside. side may be 0.

    @classmethod
    def of(cls, rows: Tensor) -> "Found":
        """Unpack one image's part of what `detect` returns."""
        rows = rows[: int((rows[:, 4] >= 0).sum())]
        side = round((rows.shape[1] - 6) ** 0.5)
        masks = rows[:, 6:].reshape(len(rows), side, side)
        return cls(rows[:, :4], rows[:, 4].clone(), rows[:, 5].long(), masks)


def detect(
    model: Any, images: PackedImages, settings: TestSettings, is_channels_last: bool, trims: bool
) -> Tensor:
    """Return what the model's own `predict` finds, as one tensor for one copy to the host.

    Args:
        model: The detector, in evaluation mode.
        images: The batch.
        settings: Those to predict with.
        is_channels_last: Whether the backbone may return its maps so; see `staying_channels_last`.
        trims: Whether to count the objects before making masks. The host then waits once.

    Returns:
        Rows [B, K, 6 + side²] of a box, a score, a label and a mask. Padding has the score -1.
    """
    with staying_channels_last(is_channels_last):
        levels = list(model.extract_feat(normalized(model.data_preprocessor, images)))
        anchors = predict_anchors(model.rpn_head, levels)
        boxes, is_box = propose(model.rpn_head, anchors, images.image_sizes, settings.rpn)
        pyramid = pyramid_for(model.roi_head, levels)
        boxes, scores = _by_class(model.roi_head, pyramid, boxes, is_box, images.image_sizes)
        boxes, scores, labels = _best(boxes, scores.where(is_box[..., None], -1.0), settings.rcnn)
        if trims:
            count = max(int((scores >= 0).sum(1).max()), 1)
            boxes, scores, labels = boxes[:, :count], scores[:, :count], labels[:, :count]
        columns = [boxes, scores[..., None], labels[..., None].float()]
        if model.roi_head.with_mask:
            seen = boxes.nan_to_num().where(scores[..., None] >= 0, 0.0)
            columns.append(_masks(model.roi_head, pyramid, seen, labels))
        return torch.cat(columns, 2)


def _by_class(
    roi_head: Any, pyramid: Pyramid, boxes: Tensor, is_box: Tensor, sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """Take proposals [B, R, 4] through the stages. Return each one's boxes [B, R, classes or 1, 4]
    and scores [B, R, classes]."""
    *earlier, last = stages_of(roi_head)
    all_logits = []
    for number, stage in enumerate(earlier):
        logits, deltas = box_outputs(roi_head, number, stage, pyramid, boxes, is_box)
        deltas = deltas_for(stage.bbox_head, deltas, logits[:, :-1].argmax(1)).view_as(boxes)
        boxes = clip(decode(boxes, deltas, stage.bbox_head.bbox_coder), sizes)
        all_logits.append(logits)
    logits, deltas = box_outputs(roi_head, len(earlier), last, pyramid, boxes, is_box)
    scores = (sum(all_logits, logits) / (len(earlier) + 1)).softmax(1)[:, :-1]

    deltas = deltas.view(*boxes.shape[:2], -1, 4)
    moved = decode(boxes[:, :, None], deltas, last.bbox_head.bbox_coder)
    clipped = clip(moved.flatten(1, 2), sizes).view_as(moved)
    # A box that is not a number stays so, as the user is to be told.
    return clipped.where(~moved.isnan(), moved), scores.unflatten(0, boxes.shape[:2])


def _best(boxes: Tensor, scores: Tensor, cfg: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Apply NMS to each class. Return the best boxes [B, K, 4], their scores and their labels."""
    batch, regions, classes = scores.shape
    scores = scores.where(scores > cfg["score_thr"], -1.0)
    scores, order = scores.transpose(1, 2).sort(descending=True, stable=True)  # [B, classes, R]
    boxes = boxes.transpose(1, 2).expand(-1, classes, -1, -1)
    boxes = boxes.gather(2, order[..., None].expand_as(boxes)).reshape(-1, regions, 4)
    scores = scores.reshape(-1, regions)
    is_kept = nms(boxes, scores >= 0, cfg["nms"]["iou_threshold"])
    kept = scores.where(is_kept, -1.0).reshape(batch, -1)
    scores, places = kept.topk(min(cfg["max_per_img"], kept.shape[1]))
    return take(boxes.reshape(batch, -1, 4), places), scores, places // regions


def _masks(roi_head: Any, pyramid: Pyramid, boxes: Tensor, labels: Tensor) -> Tensor:
    """Return the mean of the stages' masks [B, K, side²]."""
    is_real, chances = torch.ones_like(labels, dtype=torch.bool).flatten(), []
    for stage in stages_of(roi_head):
        regions = pyramid.regions(stage.mask_roi_extractor, boxes)
        chances.append(mask_logits(stage.mask_head, regions, labels.flatten(), is_real).sigmoid())
    return torch.stack(chances).mean(0).view(*labels.shape, -1)
