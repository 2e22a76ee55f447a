"""Faster and Mask R-CNN's prediction with no branch on the data, so that a trace holds for all.

It calls the model's own layers. What lies between them in mmdet decides by sizes and counts.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_det.data.depth import ValueRange
from swin_det.engine.preprocessor import swaps_channels
from swin_det.errors import InputError
from swin_det.export.onnx_ops import grouped_nms, roi_align, swap_red_and_blue
from swin_det.ops.pasting import paste_weights
from swin_det.ops.windows import pad_amount
from swin_det.plugin.detectors import plain_name

from mmdet.models.task_modules.coders.delta_xywh_bbox_coder import delta2bbox

_ALL = 2**31 - 1
_BOX_HEADS = ("Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead", "ConvFCBBoxHead")
_EXPORTABLE = {
    "bbox_head": (),
    "panoptic_head": (),
    "mask_head": (),
    "roi_head": ("StandardRoIHead",),
    "": ("MaskRCNN", "FasterRCNN"),
    "neck": ("FPN",),
    "rpn_head": ("RPNHead",),
    "rpn_head.prior_generator": ("AnchorGenerator",),
    "rpn_head.bbox_coder": ("DeltaXYWHBBoxCoder",),
    "roi_head.shared_head": (),
    "roi_head.bbox_head": _BOX_HEADS,
    "roi_head.bbox_head.bbox_coder": ("DeltaXYWHBBoxCoder",),
    "roi_head.mask_head": ("FCNMaskHead", "FewClassMaskHead"),
    "roi_head.bbox_roi_extractor": ("SingleRoIExtractor",),
    "roi_head.mask_roi_extractor": ("SingleRoIExtractor",),
}


def require_exportable(model: Any) -> None:
    def refuse(what: str) -> InputError:
        return InputError(
            f"{what} cannot be exported: only Mask R-CNN and Faster R-CNN can, with their usual "
            "parts. --part backbone works for any detector."
        )

    for path, kinds in _EXPORTABLE.items():
        part = model
        for name in filter(None, path.split(".")):
            part = getattr(part, name, None)
        if part is not None and _kind(part) not in kinds:
            raise refuse(f"{_kind(part)} (in {_kind(model)})")
    for module in model.modules():
        kind = type(module)
        if kind.__module__.startswith("mmcv.ops") and not (
            kind.__name__ == "RoIAlign" and module.aligned
        ):
            raise refuse(kind.__name__)
    for settings in (model.test_cfg.rpn, model.test_cfg.rcnn):
        options = settings.nms.keys() - {"type", "iou_threshold"}
        if options or settings.nms.get("type", "nms") != "nms":
            raise refuse(f"The NMS {dict(settings.nms)}")


def _kind(part: object) -> str:
    return plain_name(type(part).__name__)


class RcnnGraph(nn.Module):
    min_score: Tensor

    def __init__(self, model: Any, value_range: ValueRange | None) -> None:
        super().__init__()
        self.value_range = value_range
        self.model: Any = model
        self.register_buffer("min_score", torch.tensor([float(model.test_cfg.rcnn.score_thr)]))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """[1, channels, H, W], red first, to boxes [N, 4], scores [N], labels [N] and, if the
        model has them, masks [N, H, W]."""
        height, width = image.shape[2:]
        limits = torch.stack([torch.as_tensor(side) for side in (width, height) * 2]).float()
        levels = self.model.extract_feat(self._prepared(image))
        boxes, scores, labels = self._classified(levels, self._proposals(levels, limits), limits)
        if not self.model.roi_head.with_mask:
            return boxes, scores, labels
        return boxes, scores, labels, self._masks(levels, boxes, labels, height, width)

    def _prepared(self, image: Tensor) -> Tensor:
        settings = self.model.data_preprocessor
        if self.value_range is not None:
            low, high = self.value_range
            image = ((image - low) * (255 / (high - low))).clamp(0, 255).round()
        if not swaps_channels(settings) and self.model.backbone.spec.in_channels >= 3:
            image = swap_red_and_blue(image)  # the model takes OpenCV's order
        if hasattr(settings, "mean"):
            image = (image - settings.mean) / settings.std
        bottom, right = (pad_amount(side, settings.pad_size_divisor) for side in image.shape[2:])
        return F.pad(image, (0, right, 0, bottom), value=float(settings.pad_value))

    def _proposals(self, levels: tuple[Tensor, ...], limits: Tensor) -> Tensor:
        head, settings = self.model.rpn_head, self.model.test_cfg.rpn
        all_boxes, all_scores, all_levels = [], [], []
        for level, (logits, deltas) in enumerate(zip(*head(levels), strict=True)):
            anchors = head.prior_generator.single_level_grid_priors(
                logits.shape[2:], level, device=logits.device
            )
            scores = logits.permute(0, 2, 3, 1).reshape(-1).sigmoid()
            limit = settings.get("nms_pre", -1)
            count = torch.as_tensor(scores.shape[0]).clamp(max=limit if limit > 0 else _ALL)
            scores, best = scores.topk(count)
            deltas = deltas.permute(0, 2, 3, 1).reshape(-1, 4)
            all_boxes.append(_decoded(head.bbox_coder, anchors[best], deltas[best], limits))
            all_scores.append(scores)
            all_levels.append(torch.full_like(best, level))
        boxes, scores, groups = map(torch.cat, (all_boxes, all_scores, all_levels))
        sides = (boxes[:, 2:] - boxes[:, :2]).amin(1)
        wide = (sides > settings.get("min_bbox_size", -1)).nonzero()[:, 0]
        boxes, scores, groups = boxes[wide], scores[wide], groups[wide]
        kept = grouped_nms(boxes, scores, groups, settings.max_per_img, settings.nms.iou_threshold)
        return boxes[kept]

    def _classified(
        self, levels: tuple[Tensor, ...], proposals: Tensor, limits: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        roi_head, settings = self.model.roi_head, self.model.test_cfg.rcnn
        classes = roi_head.bbox_head.num_classes
        features = _pooled(roi_head.bbox_roi_extractor, levels, _with_spare(proposals))
        logits, deltas = roi_head.bbox_head(features)
        scores = logits[:-1].softmax(1)[:, :classes].reshape(-1)  # [proposals * classes]
        deltas = deltas.repeat(1, classes) if roi_head.bbox_head.reg_class_agnostic else deltas
        passing = (scores > self.min_score).nonzero()[:, 0]
        scores, labels = scores[passing], passing % classes
        anchors, deltas = proposals[passing // classes], deltas.reshape(-1, 4)[passing]
        boxes = _decoded(roi_head.bbox_head.bbox_coder, anchors, deltas, limits)
        limit = settings.max_per_img if settings.max_per_img > 0 else _ALL
        kept = grouped_nms(boxes, scores, labels, limit, settings.nms.iou_threshold)
        return boxes[kept], scores[kept], labels[kept]

    def _masks(
        self, levels: tuple[Tensor, ...], boxes: Tensor, labels: Tensor, height: int, width: int
    ) -> Tensor:
        roi_head, boxes = self.model.roi_head, _with_spare(boxes)
        features = _pooled(roi_head.mask_roi_extractor, levels, boxes)
        logits = roi_head.mask_head(features)  # [N + 1, classes, 28, 28]
        channels = F.pad(labels, (0, 1)) * int(not roi_head.mask_head.class_agnostic)
        rows = torch.arange(logits.shape[0]) * logits.shape[1] + channels
        small = logits.flatten(0, 1)[rows].sigmoid()
        down = paste_weights(boxes[:, 1], boxes[:, 3], torch.arange(height), small.shape[1])
        across = paste_weights(boxes[:, 0], boxes[:, 2], torch.arange(width), small.shape[2])
        masks = down @ small @ across.transpose(1, 2) >= self.model.test_cfg.rcnn.mask_thr_binary
        return masks[:-1]


def _with_spare(boxes: Tensor) -> Tensor:
    """Runtimes differ on empty batches, so the heads always get one more box."""
    return torch.cat([boxes, torch.tensor([[0.0, 0.0, 1.0, 1.0]])])


def _decoded(coder: Any, anchors: Tensor, deltas: Tensor, limits: Tensor) -> Tensor:
    options = dict(add_ctr_clamp=coder.add_ctr_clamp, ctr_clamp=coder.ctr_clamp)
    anchors, deltas = _with_spare(anchors), _with_spare(deltas)
    boxes = delta2bbox(anchors, deltas, coder.means, coder.stds, **options)[:-1]
    return torch.minimum(boxes.clamp(min=0), limits) if coder.clip_border else boxes


def _pooled(extractor: Any, levels: tuple[Tensor, ...], boxes: Tensor) -> Tensor:
    """[N, C, h, w], each from the level that suits its box's size."""
    level_of = extractor.map_roi_levels(F.pad(boxes, (1, 0)), extractor.num_inputs)
    chosen = [(level_of == level).nonzero()[:, 0] for level in range(extractor.num_inputs)]
    pooled = list(map(roi_align, levels, [boxes[each] for each in chosen], extractor.roi_layers))
    return torch.cat(pooled)[torch.cat(chosen).argsort()]
