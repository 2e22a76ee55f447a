"""What is registered with mmdet."""

from swin_det.compat import mmcv_ops, opencv

opencv.require()
mmcv_ops.supply_if_missing()  # mmdet's models cannot be imported before this

from swin_det.plugin import amp, checkpoint_hook, dataset, mask_head, metric  # noqa: E402, F401
from swin_det.plugin.backbone import SwinBackbone  # noqa: E402
from swin_det.plugin.classifier import SwinClassifier  # noqa: E402

__all__ = ["SwinBackbone", "SwinClassifier"]
