"""mmdet's mask head, fitted to small sets of one's own."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.pasting import masks_in_boxes

from mmdet.models.roi_heads.mask_heads import FCNMaskHead
from mmdet.registry import MODELS

COCO_CLASSES = 80


@MODELS.register_module()
class FewClassMaskHead(FCNMaskHead):
    """`FCNMaskHead` draws its last layer with variance 2 / classes. With one class the first
    logits are nine times COCO's, and a short run spends its steps undoing them. This head starts
    at COCO's scale; its parameters and their names are the same."""

    def init_weights(self) -> None:
        super().init_weights()
        with torch.no_grad():
            self.conv_logits.weight *= min(self.conv_logits.out_channels / COCO_CLASSES, 1) ** 0.5

    def loss_and_target(
        self,
        mask_preds: Tensor,  # [RoIs, classes, 28, 28]
        sampling_results: list[Any],
        batch_gt_instances: list[Any],
        rcnn_train_cfg: Any,
    ) -> dict[str, Any]:
        """Objects that were labelled with a box alone stay out of the loss."""
        if not any("has_mask" in truth for truth in batch_gt_instances):
            return super().loss_and_target(
                mask_preds, sampling_results, batch_gt_instances, rcnn_train_cfg
            )
        targets = self.get_targets(sampling_results, batch_gt_instances, rcnn_train_cfg)
        labels = torch.cat([sampled.pos_gt_labels for sampled in sampling_results])
        counts = torch.cat(
            [
                truth.get("has_mask", truth.labels >= 0)[sampled.pos_assigned_gt_inds]
                for truth, sampled in zip(batch_gt_instances, sampling_results, strict=True)
            ]
        )
        loss = mask_preds[:0].sum()  # keeps the head in the graph, as DDP requires
        if counts.any():
            channels = labels[counts] * (not self.class_agnostic)
            loss = self.loss_mask(mask_preds[counts], targets[counts], channels)
        return dict(loss_mask=dict(loss_mask=loss), mask_targets=targets)


def pasted_masks(head: FCNMaskHead, call: Mapping[str, Any]) -> Iterator[CroppedMask] | None:
    """Return the masks that `_predict_by_feat_single(**call)` gives, each cropped. None is for the
    options that mmdet's own method must take."""
    boxes, meta, threshold = call["bboxes"], call["img_meta"], call["rcnn_test_cfg"].mask_thr_binary
    if threshold <= 0 or not call.get("rescale"):
        return None
    boxes /= boxes.new_tensor(meta["scale_factor"]).repeat(2)  # in place, as mmdet's does
    masks = torch.as_tensor(call["mask_preds"], device=boxes.device)
    masks = masks[torch.arange(len(boxes)), call["labels"] * (not head.class_agnostic)].float()
    masks = masks if call.get("activate_map") else masks.sigmoid()  # [N, 28, 28]
    on_host = masks.numpy(force=True), boxes.float().numpy(force=True)
    return masks_in_boxes(*on_host, meta["ori_shape"][:2], threshold)


def whole_masks(masks: Iterable[CroppedMask], count: int, height: int, width: int) -> Tensor:
    """Return the masks in mmdet's form, [count, height, width]."""
    canvas = np.zeros((count, height, width), bool)  # which costs nothing until it is written to
    for whole, mask in zip(canvas, masks, strict=True):
        left, top, right, bottom = mask.box
        whole[top:bottom, left:right] = mask.pixels
    return torch.from_numpy(canvas)


def cropped_masks(masks: Tensor) -> Iterator[CroppedMask]:
    """Crop masks [N, height, width] where they are, so that only the crops leave a GPU."""
    if masks.is_cpu:  # where numpy is eight times as fast
        yield from map(CroppedMask.of, masks.numpy(force=True))
        return
    rows, columns = (masks.any(axis).numpy(force=True) for axis in (2, 1))
    for mask, is_row, is_column in zip(masks, rows, columns, strict=True):
        top, left = int(is_row.argmax()), int(is_column.argmax())
        if not is_row[top]:
            yield CroppedMask.of(np.zeros((0, 0), bool))
            continue
        bottom, right = (
            len(is_row) - is_row[::-1].argmax(),
            len(is_column) - is_column[::-1].argmax(),
        )
        yield CroppedMask(mask[top:bottom, left:right].numpy(force=True).astype(bool), left, top)
