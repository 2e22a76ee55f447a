"""An R-CNN's prediction with no branch on the data, so that a trace holds for all.

It calls the model's own layers. What lies between them in mmdet decides by sizes and counts.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_det.data.media.bit_depth import ValueRange
from swin_det.engine.mmengine_internals import swaps_channels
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
    "roi_head": ("StandardRoIHead", "CascadeRoIHead"),
    "": ("MaskRCNN", "FasterRCNN", "CascadeRCNN"),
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
            f"{what} cannot be exported: only Mask, Faster and Cascade R-CNN can, with their usual "
            "parts. --part backbone works for any detector."
        )

    for path, kinds in _EXPORTABLE.items():
        parts = [model]
        for name in filter(None, path.split(".")):
            parts = [stage for part in parts for stage in _stages(getattr(part, name, None))]
        for part in (part for part in parts if _kind(part) not in kinds):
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


def _stages(part: Any) -> list[Any]:
    """A cascade has a list where the others have one part."""
    return [] if part is None else list(part) if isinstance(part, nn.ModuleList) else [part]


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
        if self.value_range is not None:
            low, high = self.value_range
            image = ((image - low) * (255 / (high - low))).clamp(0, 255).round()
        boxes, scores, labels, *masks = self.detect(image, self.min_score)
        if not masks:
            return boxes, scores, labels
        down, across = self.paste_weights(boxes, masks[0], *image.shape[2:])
        pasted = down @ masks[0] @ across >= self.model.test_cfg.rcnn.mask_thr_binary
        return boxes, scores, labels, pasted[:-1]

    def detect(self, image: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        """The masks are the head's probabilities, [N + 1, 28, 28]; see `_with_spare`."""
        levels, limits = self.model.extract_feat(self._prepared(image)), limits_of(*image.shape[2:])
        found = self._classified(levels, self._proposals(levels, limits), limits, min_score)
        if not self.model.roi_head.with_mask:
            return found
        return *found, self._masks(levels, found[0], found[2])

    @staticmethod
    def paste_weights(boxes: Tensor, masks: Tensor, height: int, width: int) -> tuple[Tensor, ...]:
        """[N + 1, height, 28] and [N + 1, 28, width], to multiply the masks by on either side."""
        boxes = _with_spare(boxes)
        down = paste_weights(boxes[:, 1], boxes[:, 3], torch.arange(height), masks.shape[1])
        across = paste_weights(boxes[:, 0], boxes[:, 2], torch.arange(width), masks.shape[2])
        return down, across.transpose(1, 2)

    def _prepared(self, image: Tensor) -> Tensor:
        settings = self.model.data_preprocessor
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
        self, levels: tuple[Tensor, ...], proposals: Tensor, limits: Tensor, min_score: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each stage of a cascade refines the boxes of the last, and all vote on the class."""
        roi_head, settings = self.model.roi_head, self.model.test_cfg.rcnn
        heads, votes = _stages(roi_head.bbox_head), []
        for head, extractor in zip(heads, _stages(roi_head.bbox_roi_extractor), strict=True):
            logits, deltas = head(_pooled(extractor, levels, _with_spare(proposals)))
            votes.append(logits)
            classes = head.num_classes
            deltas = (deltas.repeat(1, classes) if head.reg_class_agnostic else deltas).reshape(
                -1, 4
            )
            if head is not heads[-1]:
                likeliest = torch.arange(logits.shape[0]) * classes + logits[:, :classes].argmax(1)
                proposals = _decoded(head.bbox_coder, proposals, deltas[likeliest[:-1]], limits)
        probabilities = torch.stack(votes).mean(0).softmax(1)
        scores = probabilities[:-1, :classes].reshape(-1)  # [proposals * classes]
        passing = (scores > min_score).nonzero()[:, 0]
        scores, labels = scores[passing], passing % classes
        boxes = _decoded(head.bbox_coder, proposals[passing // classes], deltas[passing], limits)
        limit = settings.max_per_img if settings.max_per_img > 0 else _ALL
        kept = grouped_nms(boxes, scores, labels, limit, settings.nms.iou_threshold)
        return boxes[kept], scores[kept], labels[kept]

    def _masks(self, levels: tuple[Tensor, ...], boxes: Tensor, labels: Tensor) -> Tensor:
        roi_head, votes = self.model.roi_head, []
        extractors = _stages(roi_head.mask_roi_extractor)
        for head, extractor in zip(_stages(roi_head.mask_head), extractors, strict=True):
            logits = head(
                _pooled(extractor, levels, _with_spare(boxes))
            )  # [N + 1, classes, 28, 28]
            channels = F.pad(labels, (0, 1)) * int(not head.class_agnostic)
            rows = torch.arange(logits.shape[0]) * logits.shape[1] + channels
            votes.append(logits.flatten(0, 1)[rows].sigmoid())
        return torch.stack(votes).mean(0)


def limits_of(height: int, width: int) -> Tensor:
    """The most that a box's left, top, right and bottom can be."""
    return torch.stack([torch.as_tensor(side) for side in (width, height) * 2]).float()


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
