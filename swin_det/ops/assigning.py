"""The rule of mmdet's `MaxIoUAssigner`, in memory that does not grow with the objects."""

from typing import Any

from torch import Tensor

from swin_det.ops.boxes import match


def unsupported_setting(assigner: Any) -> str | None:
    """Return the name of an attribute of mmdet's assigner that `assign` would not obey."""
    calculator = assigner.iou_calculator
    is_plain = type(calculator).__name__ == "BboxOverlaps2D" and calculator.dtype is None
    obeys = dict(
        neg_iou_thr=isinstance(assigner.neg_iou_thr, float | tuple),
        gt_max_assign_all=assigner.gt_max_assign_all or not assigner.match_low_quality,
        ignore_iof_thr=assigner.ignore_iof_thr <= 0,
        perm_repeat_gt_cfg=assigner.perm_repeat_gt_cfg is None,
        iou_calculator=is_plain,
    )
    return next((name for name, holds in obeys.items() if not holds), None)


def assign(
    boxes: Tensor, is_box: Tensor, objects: Tensor, counts: Tensor, assigner: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each box's largest IoU, its object, and whether it is positive, and negative [B, N].

    The tensors that are given are those of `match`.
    """
    min_claim = assigner.min_pos_iou if assigner.match_low_quality else None
    iou, chosen, is_claimed = match(boxes, is_box, objects, counts, min_claim)
    is_empty = (counts == 0)[:, None]  # all the boxes of such an image are negative
    is_positive = ((iou >= assigner.pos_iou_thr) | is_claimed) & ~is_empty
    if isinstance(assigner.neg_iou_thr, tuple):
        is_low = (iou >= assigner.neg_iou_thr[0]) & (iou < assigner.neg_iou_thr[1])
    else:
        is_low = iou < assigner.neg_iou_thr
    return iou, chosen, is_positive & is_box, (is_low | is_empty) & ~is_positive & is_box
