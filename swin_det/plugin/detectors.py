"""mmdet's detectors, with our faster parts wherever they have stock ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from swin_det.models.bypass import is_unwatched, staying_channels_last
from swin_det.models.trunk import SwinTrunk
from swin_det.ops.uploads import without_waiting
from swin_det.ops.winograd import MIN_CHANNELS
from swin_det.plugin import fast_dino, fast_heads, fast_mask2former, fast_transformers
from swin_det.plugin.box_head import ContextRoIHead, EdgeBBoxHead
from swin_det.plugin.fast_layers import AcceleratedConv2d, faster_linear_layers, is_plain_fp32
from swin_det.plugin.mask_head import FewClassMaskHead

from mmcv.cnn.bricks.transformer import FFN
from mmcv.ops import MultiScaleDeformableAttention, RoIAlign
from mmdet import models
from mmdet.models.task_modules import MaxIoUAssigner
from mmdet.registry import MODELS

PREFIX = "Accelerated"
ACCELERATED = ("MaskRCNN", "FasterRCNN", "CascadeRCNN", "HybridTaskCascade", "DINO", "Mask2Former")

_MASK_HEADS = (models.FCNMaskHead, models.HTCMaskHead, FewClassMaskHead)
BOX_HEADS = (
    models.ConvFCBBoxHead,
    models.Shared2FCBBoxHead,
    models.Shared4Conv1FCBBoxHead,
    EdgeBBoxHead,
)
_ROI_HEADS = (
    models.StandardRoIHead,
    models.CascadeRoIHead,
    models.HybridTaskCascadeRoIHead,
    ContextRoIHead,
)
_FAST_FORMS = {
    kind: getattr(module, PREFIX + kind.__name__)
    for module, kinds in (
        (fast_heads, (models.RPNHead, models.SingleRoIExtractor, *BOX_HEADS, *_MASK_HEADS)),
        (fast_transformers, (FFN, nn.MultiheadAttention, models.MaskFormerFusionHead)),
        (fast_transformers, (models.DetDataPreprocessor, models.MSDeformAttnPixelDecoder)),
        (fast_transformers, (MultiScaleDeformableAttention,)),
        (fast_dino, (models.DINOHead, models.CdnQueryGenerator)),
        (fast_mask2former, (models.Mask2FormerHead,)),
    )
    for kind in kinds
}
_PLAIN_FORMS = {fast: plain for plain, fast in _FAST_FORMS.items()}
_PLAIN_FORMS[fast_heads.AcceleratedMaxIoUAssigner] = MaxIoUAssigner


def plain_class(part: object) -> type:
    """Return a part's class, or the one that it is a faster form of."""
    return _PLAIN_FORMS.get(type(part), type(part))


def plain_name(kind: object) -> str:
    """mmdet's name for a config's `type`."""
    return str(kind).removeprefix(PREFIX)


def _accelerate(detector: nn.Module) -> None:
    for module in detector.modules():
        if AcceleratedConv2d.suits(module):
            module.__class__ = AcceleratedConv2d
        elif type(module) in _FAST_FORMS:
            module.__class__ = _FAST_FORMS[type(module)]


def _has_fast_backbone(detector: Any) -> bool:
    backbone = detector.backbone
    return isinstance(backbone, SwinTrunk) and backbone.spec.attention != "reference"


def _has_stock_parts(detector: Any) -> bool:
    roi_head = getattr(detector, "roi_head", None)
    kinds = [type(getattr(detector, name, None)) for name in ("neck", "rpn_head")]
    if kinds != [models.FPN, models.RPNHead] or type(roi_head) not in _ROI_HEADS:
        return False
    parts = [
        m
        for c in detector.roi_head.children()
        for m in (c if isinstance(c, nn.ModuleList) else [c])
    ]
    are_stock = all(
        type(part) in (*BOX_HEADS, *_MASK_HEADS, models.SingleRoIExtractor) for part in parts
    )
    compiled = [m for m in detector.modules() if type(m).__module__.startswith("mmcv.ops")]
    return are_stock and all(type(m) is RoIAlign and m.pool_mode == "avg" for m in compiled)


class _AcceleratedRCNN:
    def __init__(self: Any, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if _has_fast_backbone(self) and _has_stock_parts(self):
            _accelerate(self)
            if type(getattr(self.rpn_head, "assigner", None)) is MaxIoUAssigner:
                self.rpn_head.assigner.__class__ = fast_heads.AcceleratedMaxIoUAssigner
            self.backbone.keeps_channels_last = self.neck.out_channels >= MIN_CHANNELS

    def loss(self, batch_inputs: Tensor, *others: Any, **options: Any) -> Any:
        with staying_channels_last(self._may_stay_channels_last(batch_inputs)):
            return super().loss(batch_inputs, *others, **options)  # type: ignore[misc]

    def predict(self, batch_inputs: Tensor, *others: Any, **options: Any) -> Any:
        with staying_channels_last(self._may_stay_channels_last(batch_inputs)):
            return super().predict(batch_inputs, *others, **options)  # type: ignore[misc]

    def _may_stay_channels_last(self: Any, images: Tensor) -> bool:
        is_accelerated = isinstance(getattr(self, "rpn_head", None), fast_heads.AcceleratedRPNHead)
        return is_accelerated and is_plain_fp32(images) and is_unwatched(self)


class AcceleratedTransformer:
    def __init__(self: Any, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if _has_fast_backbone(self):
            _accelerate(self)


@MODELS.register_module()
class AcceleratedMaskRCNN(_AcceleratedRCNN, models.MaskRCNN):
    pass


@MODELS.register_module()
class AcceleratedFasterRCNN(_AcceleratedRCNN, models.FasterRCNN):
    pass


@MODELS.register_module()
class AcceleratedCascadeRCNN(_AcceleratedRCNN, models.CascadeRCNN):
    pass


@MODELS.register_module()
class AcceleratedHybridTaskCascade(_AcceleratedRCNN, models.HybridTaskCascade):
    pass


@MODELS.register_module()
class AcceleratedDINO(AcceleratedTransformer, models.DINO):
    def forward_transformer(self, img_feats: Sequence[Tensor], *others: Any, **options: Any) -> Any:
        with faster_linear_layers(img_feats[0]):
            return super().forward_transformer(img_feats, *others, **options)

    def pre_transformer(self, mlvl_feats: Sequence[Tensor], *others: Any, **options: Any) -> Any:
        with without_waiting(mlvl_feats[0].device):
            return super().pre_transformer(mlvl_feats, *others, **options)


@MODELS.register_module()
class AcceleratedMask2Former(AcceleratedTransformer, models.Mask2Former):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if _has_fast_backbone(self):
            self.backbone.keeps_channels_last = not self.with_neck

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[Any], rescale: bool = True
    ) -> list[Any]:
        if not self._may_skip_masks(batch_inputs):
            return super().predict(batch_inputs, batch_data_samples, rescale)
        fusion = self.panoptic_fusion_head
        least = fusion.test_cfg.get("score_thr", 0)
        with staying_channels_last(is_unwatched(self.backbone)):
            maps = self.extract_feat(batch_inputs)
            with faster_linear_layers(batch_inputs):
                outputs = self.panoptic_head.likely_objects(maps, least)
        found = []
        for logits, masks, sample in zip(*outputs, batch_data_samples, strict=True):
            wanted = sample.ori_shape if rescale else sample.img_shape
            masks = fast_mask2former.enlarged(
                masks, batch_inputs.shape[2:], sample.img_shape, wanted
            )
            found.append(dict(ins_results=fusion.instance_postprocess(logits, masks)))
        return self.add_pred_to_datasample(batch_data_samples, found)

    def _may_skip_masks(self, images: Tensor) -> bool:
        settings = self.panoptic_fusion_head.test_cfg
        if settings.get("panoptic_on", True) or not settings.get("instance_on"):
            return False
        parts = self.panoptic_head, self.panoptic_fusion_head
        are_ours = all(type(part) in _PLAIN_FORMS and is_unwatched(part) for part in parts)
        has_other_mode = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
        return are_ours and is_plain_fp32(images) and not has_other_mode
