"""Supply `mmcv._ext`, the compiled part of mmcv, from torchvision.

Needed with mmcv-lite 2.1, where mmdet 3.3 cannot import its models without it. The functions
take the arguments that mmcv's Python wrappers pass, and fill the tensors that those allocate.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any, NoReturn

import torch
import torchvision
from torch import Tensor

_EXTENSION = "mmcv._ext"
_AVERAGE_POOLING = 1


class MissingOpError(NotImplementedError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"The mmcv op {name} needs a compiled mmcv; swin_det supplies only NMS and average "
            "RoIAlign. Use a model without this op, or replace mmcv-lite with a compiled mmcv 2.1."
        )


def supply_if_missing() -> None:
    """Does nothing beside a compiled mmcv."""
    if _EXTENSION in sys.modules or find_spec(_EXTENSION) is not None:
        return
    # With no loader in the spec, mmengine rightly goes on reporting that mmcv is not compiled.
    module = module_from_spec(ModuleSpec(_EXTENSION, loader=None))
    vars(module).update(
        nms=nms,
        roi_align_forward=roi_align_forward,
        roi_align_backward=roi_align_backward,
        __getattr__=_missing_op,
    )
    sys.modules[_EXTENSION] = module


def _missing_op(name: str) -> Callable[..., NoReturn]:
    """mmcv looks up every op on import, so one that we lack may fail only when it is called."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise MissingOpError(name)

    return refuse


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """Boxes [K, 4] and scores [K] to the kept indices, best first."""
    boxes = _at_least_fp32(boxes)
    if offset:  # the far corner is then inside the box
        boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
    return torchvision.ops.nms(boxes, scores.to(boxes.dtype), iou_threshold)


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
    features = _at_least_fp32(features)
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
    grad_output = _at_least_fp32(grad_output)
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
