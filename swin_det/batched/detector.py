"""A whole R-CNN's losses, from a packed batch."""

from typing import Any

import torch
from torch import Tensor

from swin_det.batched.packing import PackedBatch, PackedImages
from swin_det.batched.rpn import predict_anchors, propose, rpn_losses
from swin_det.batched.stages import roi_losses
from swin_det.compat.mmdet_models import swaps_channels
from swin_det.models.bypass import is_unwatched, staying_channels_last


def batched_losses(model: Any, batch: PackedBatch) -> dict[str, Tensor]:
    """Return what the model's own `loss` gives for the batch, under the same names."""
    with staying_channels_last(is_unwatched(model.backbone)):
        levels = list(model.extract_feat(normalized(model.data_preprocessor, batch)))
        anchors = predict_anchors(model.rpn_head, levels)
        losses = rpn_losses(model.rpn_head, anchors, batch)
        proposals = propose(model.rpn_head, anchors, batch.image_sizes, proposal_cfg(model))
        return losses | roi_losses(model.roi_head, levels, *proposals, batch)


def proposal_cfg(model: Any) -> Any:
    return model.train_cfg.get("rpn_proposal", model.test_cfg.rpn)


def normalized(preprocessor: Any, batch: PackedBatch | PackedImages) -> Tensor:
    """Return the images [B, C, H, W] as mmdet's preprocessor would."""
    images = (batch.pixels.flip(1) if swaps_channels(preprocessor) else batch.pixels).float()
    if hasattr(preprocessor, "mean"):
        images = (images - preprocessor.mean) / preprocessor.std
    widths, heights = batch.pixel_sizes[:, None, None, None].unbind(4)
    y, x = (torch.arange(side, device=images.device) for side in images.shape[2:])
    return images.where((y[:, None] < heights) & (x < widths), float(preprocessor.pad_value))
