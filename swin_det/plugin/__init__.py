"""What is registered with mmdet. Importing mmdet imports this package; see `swin_det.__init__`."""

from mmengine.registry import MODELS

from swin_det.plugin import (  # noqa: F401
    amp,
    checkpointer,
    dataset,
    detectors,
    grounding,
    layer_decay,
    metric,
    optimizer,
    resizing,
)
from swin_det.plugin.backbone import SwinBackbone
from swin_det.plugin.backbone_v2 import SwinV2Backbone
from swin_det.plugin.classifier import SwinClassifier

__all__ = ["SwinBackbone", "SwinClassifier", "SwinV2Backbone"]

# Every OpenMMLab library, such as mmsegmentation, also looks in mmengine's registry.
MODELS.register_module(module=SwinBackbone)
MODELS.register_module(module=SwinV2Backbone)
