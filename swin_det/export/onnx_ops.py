"""NMS and RoIAlign as ONNX's standard operators. torchvision computes them while tracing."""

from typing import Any

import torch
import torchvision
from torch import Tensor


class _Nms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, boxes: Tensor, scores: Tensor, limit: int, iou: float) -> Tensor:
        """[1, N, 4] and [1, 1, N] to [kept, 3]: image, class and box."""
        kept = torchvision.ops.nms(boxes[0], scores[0, 0], iou)[:limit]
        return torch.nn.functional.pad(kept[:, None], (2, 0))

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, limit: int, iou: float) -> Any:
        limits = (graph.op("Constant", value_t=torch.tensor([value])) for value in (limit, iou))
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


def grouped_nms(boxes: Tensor, scores: Tensor, groups: Tensor, limit: int, iou: float) -> Tensor:
    """The indices kept, best first. Each group is moved clear of the others."""
    span = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
    apart = boxes + (groups.to(boxes.dtype) * span)[:, None]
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


def swap_red_and_blue(images: Tensor) -> Tensor:
    """In [B, 3 or 4, H, W]."""
    return torch.cat([images[:, :3].flip(1), images[:, 3:]], 1)
