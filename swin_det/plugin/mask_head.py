"""mmdet's mask head, with a start that does not depend on the number of classes."""

import torch

from swin_det.plugin.classes import COCO_CLASSES

from mmdet.models.roi_heads.mask_heads import FCNMaskHead
from mmdet.registry import MODELS


@MODELS.register_module()
class FewClassMaskHead(FCNMaskHead):
    """`FCNMaskHead` draws its last layer with variance 2 / classes. With one class the first
    logits are nine times COCO's, and a short run spends its steps undoing them. This head starts
    at COCO's scale; its parameters and their names are the same."""

    def init_weights(self) -> None:
        super().init_weights()
        with torch.no_grad():
            self.conv_logits.weight *= min(self.conv_logits.out_channels / COCO_CLASSES, 1) ** 0.5
