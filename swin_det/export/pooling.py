"""RoIAlign over a pyramid, as a graph."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.export.boxes import with_spare
from swin_det.export.onnx_ops import count_to, roi_align, sizes_of, where_true


def for_pooling(neck: Any, levels: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the same maps, as the output of a convolution. OpenVINO then holds them channels-last,
    where its RoIAlign is many times as fast as on the output of a norm."""
    if not neck.fpn_convs[0].with_norm:
        return levels
    ones = torch.ones(neck.out_channels, 1, 1, 1)
    return [F.conv2d(maps, ones, groups=neck.out_channels) for maps in levels]


def pooled(extractor: Any, levels: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """Return [N, C, h, w], each from the level that suits its box's size."""
    size = (boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt() / extractor.finest_scale + 1e-6
    starts = torch.tensor([2.0**level for level in range(1, extractor.num_inputs)])
    level_of = (size[:, None] >= starts).float().sum(1)  # [N]

    parts, order = [], []
    spare, boxes = sizes_of(boxes)[:1], with_spare(boxes)  # so that each level has a box
    for level, (maps, layer) in enumerate(zip(levels, extractor.roi_layers, strict=False)):
        order.append(torch.cat([where_true(level_of == level), spare]))
        parts.append(roi_align(maps, boxes[order[-1]], layer))
    sources = torch.cat(order)
    places = sources.scatter(0, sources, count_to(sizes_of(sources)[0]))
    return torch.cat(parts)[places[: spare[0]]]
