"""RoIAlign."""

import torch
import torchvision
from torch import Tensor

from swin_det.compat.mmcv_ops.common import MissingOpError, at_least_fp32

_AVERAGE_POOLING = 1


def roi_align_forward(
    features: Tensor,  # [B, C, H, W]
    rois: Tensor,  # [K, 5]: image, x1, y1, x2, y2
    output: Tensor,  # [K, C, aligned_height, aligned_width]
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode != _AVERAGE_POOLING:
        raise MissingOpError("roi_align with pool_mode='max'")
    features = at_least_fp32(features)
    size = (aligned_height, aligned_width)
    output.copy_(
        torchvision.ops.roi_align(
            features, rois.to(features.dtype), size, spatial_scale, sampling_ratio, aligned
        )
    )


def roi_align_backward(
    grad_output: Tensor,  # [K, C, aligned_height, aligned_width]
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_features: Tensor,  # [B, C, H, W]
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    grad_output = at_least_fp32(grad_output)
    # torchvision has no public name for its backward kernel.
    gradient = torch.ops.torchvision._roi_align_backward(
        grad_output,
        rois.to(grad_output.dtype),
        spatial_scale,
        aligned_height,
        aligned_width,
        *grad_features.shape,
        sampling_ratio,
        aligned,
    )
    grad_features.copy_(gradient)
