"""mmdet's R-CNN detectors, with the parts of `fast_heads.py` wherever they have stock ones."""

from typing import Any

from torch import nn

from swin_det.models.trunk import SwinTrunk
from swin_det.ops.winograd import MIN_CHANNELS
from swin_det.plugin import fast_heads
from swin_det.plugin.mask_head import FewClassMaskHead

from mmcv.ops import RoIAlign
from mmdet import models
from mmdet.registry import MODELS

PREFIX = "Accelerated"
ACCELERATED = ("MaskRCNN", "FasterRCNN", "CascadeRCNN", "HybridTaskCascade")

_MASK_HEADS = (models.FCNMaskHead, models.HTCMaskHead, FewClassMaskHead)
_BOX_HEADS = (models.ConvFCBBoxHead, models.Shared2FCBBoxHead, models.Shared4Conv1FCBBoxHead)
_ROI_HEADS = (models.StandardRoIHead, models.CascadeRoIHead, models.HybridTaskCascadeRoIHead)
_KEEPS_SIZE = dict(kernel_size=(3, 3), stride=(1, 1), padding=(1, 1), dilation=(1, 1), groups=1)


def plain_name(kind: object) -> str:
    """mmdet's name for a config's `type`."""
    return str(kind).removeprefix(PREFIX)


def accelerate(detector: Any) -> None:
    """Features are then channels-last, which a part that we do not know might not take."""
    if not _has_stock_parts(detector):
        return
    for part in (detector.neck, detector.rpn_head, detector.roi_head):
        for module in part.modules():
            if _has_fast_form(module):
                module.__class__ = getattr(fast_heads, PREFIX + type(module).__name__)
    detector.backbone.keeps_channels_last = detector.neck.out_channels >= MIN_CHANNELS


def _has_stock_parts(detector: Any) -> bool:
    backbone, roi_head = detector.backbone, getattr(detector, "roi_head", None)
    if not isinstance(backbone, SwinTrunk) or backbone.spec.attention == "reference":
        return False
    kinds = [type(getattr(detector, name, None)) for name in ("neck", "rpn_head")]
    if kinds != [models.FPN, models.RPNHead] or type(roi_head) not in _ROI_HEADS:
        return False
    parts = [
        m
        for c in detector.roi_head.children()
        for m in (c if isinstance(c, nn.ModuleList) else [c])
    ]
    are_stock = all(
        type(part) in (*_BOX_HEADS, *_MASK_HEADS, models.SingleRoIExtractor) for part in parts
    )
    compiled = [m for m in detector.modules() if type(m).__module__.startswith("mmcv.ops")]
    return are_stock and all(type(m) is RoIAlign and m.pool_mode == "avg" for m in compiled)


def _has_fast_form(module: nn.Module) -> bool:
    if type(module) is nn.Conv2d:
        is_3x3 = all(getattr(module, key) == value for key, value in _KEEPS_SIZE.items())
        return is_3x3 and module.padding_mode == "zeros"
    return type(module) in (nn.Linear, models.RPNHead, models.SingleRoIExtractor, *_MASK_HEADS)


class _Accelerated:
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        accelerate(self)


@MODELS.register_module()
class AcceleratedMaskRCNN(_Accelerated, models.MaskRCNN):
    pass


@MODELS.register_module()
class AcceleratedFasterRCNN(_Accelerated, models.FasterRCNN):
    pass


@MODELS.register_module()
class AcceleratedCascadeRCNN(_Accelerated, models.CascadeRCNN):
    pass


@MODELS.register_module()
class AcceleratedHybridTaskCascade(_Accelerated, models.HybridTaskCascade):
    pass
