"""Operations that trace into ONNX nodes which every runtime takes, and computes alike.

They keep to the operators and types that TensorRT's parser lists, and allow for OpenVINO, which
holds integers in 32 bits and divides them as floats.
"""

from typing import Any

import torch
import torchvision
from torch import Tensor


def sizes_of(tensor: Tensor) -> Tensor:
    """Return its shape as one tensor. Reading `.shape` would add nodes for each side."""
    return torch._shape_as_tensor(tensor)


def count_to(end: Tensor) -> Tensor:
    return torch.arange(end)  # type: ignore[call-overload]


def quotient(whole: Tensor, divisor: Tensor | int) -> Tensor:
    """Return `whole // divisor`, for numbers from 0 to 2**24."""
    return torch.div(whole, divisor, rounding_mode="trunc")


def divide(whole: Tensor, divisor: Tensor | int) -> tuple[Tensor, Tensor]:
    """Return `divmod(whole, divisor)`, exactly, for numbers that may be negative or over 2**24."""
    step = torch.as_tensor(divisor).float()
    guess = (whole.float() / step).floor().long()
    result = guess + ((whole - guess * divisor).float() / step).floor().long()
    return result, whole - result * divisor


def clamped(values: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """`clamp` becomes a Clip, which takes no integers and no tensors as its ends."""
    low, high = (end if isinstance(end, Tensor) else values.new_tensor(end) for end in (low, high))
    return torch.minimum(torch.maximum(values, low), high)


def where_true(flags: Tensor) -> Tensor:
    """Return the places of the true ones among [N] flags."""
    return flags.float().nonzero().reshape(-1)


class _Nms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, boxes: Tensor, scores: Tensor, limit: int, iou: float) -> Tensor:
        """[1, N, 4] and [1, 1, N] to [kept, 3]: image, class and box."""
        kept = torchvision.ops.nms(boxes[0], scores[0, 0], iou)[:limit]
        return torch.nn.functional.pad(kept[:, None], (2, 0))

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, limit: int, iou: float) -> Any:
        values = (limit, iou, 0.0)  # the last is what a score must exceed
        limits = (graph.op("Constant", value_t=torch.tensor([value])) for value in values)
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


def grouped_nms(boxes: Tensor, scores: Tensor, groups: Tensor, limit: int, iou: float) -> Tensor:
    """Return the indices kept, best first, of at least one box. Each group is moved clear of the
    others."""
    apart = boxes + (groups.float() * (boxes.max() + 1))[:, None]
    return _Nms.apply(apart[None], scores[None, None], limit, float(iou))[:, 2]


class _RoiAlign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, boxes: Tensor, images: Tensor, layer: Any) -> Tensor:
        rois = torch.cat([images[:, None].to(boxes.dtype), boxes], dim=1)
        settings = (layer.output_size, layer.spatial_scale, layer.sampling_ratio)
        return torchvision.ops.roi_align(maps, rois, *settings, aligned=True)

    @staticmethod
    def symbolic(graph: Any, maps: Any, boxes: Any, images: Any, layer: Any) -> Any:
        size = dict(output_height_i=layer.output_size[0], output_width_i=layer.output_size[1])
        grid = dict(sampling_ratio_i=layer.sampling_ratio, spatial_scale_f=layer.spatial_scale)
        aligned = dict(coordinate_transformation_mode_s="half_pixel")
        return graph.op("RoiAlign", maps, boxes, images, **size, **grid, **aligned)


def roi_align(maps: Tensor, boxes: Tensor, layer: Any) -> Tensor:
    """[1, C, H, W] and [N, 4] to [N, C, h, w], with the settings of one of mmcv's layers."""
    return _RoiAlign.apply(maps, boxes, torch.zeros_like(boxes[:, 0], dtype=torch.long), layer)
