"""mmdet's `SingleRoIExtractor`, which pools each box from the level that suits its size."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.constants import constant, filled
from swin_det.ops.pooling import differentiable_pool


class Pyramid:
    """A neck's maps [B, C, h, w] in one tensor, so that one kernel pools from them all."""

    def __init__(self, levels: Sequence[Tensor]) -> None:
        rows = [maps.permute(0, 2, 3, 1).flatten(0, 2) for maps in levels]
        self._pixels = torch.cat(rows)  # [P, C]
        facts: list[int] = []
        for level, maps in enumerate(levels):
            facts += [sum(map(len, rows[:level])), *maps.shape[2:]]
        self._levels = filled(facts, self._pixels.device).view(-1, 3)  # first row, height, width

    def regions(self, extractor: Any, boxes: Tensor) -> Tensor:
        """Return the features [B·K, C, h, w] of boxes [B, K, 4], laid out channels-last."""
        layers, device = extractor.roi_layers[: len(self._levels)], boxes.device
        level = extractor.map_roi_levels(F.pad(boxes.flatten(0, 1), (1, 0)), len(layers))
        level = level.clamp(0, len(layers) - 1)  # a box that is inside out has the size NaN
        first, height, width = self._levels[level].view(*boxes.shape[:2], 3).unbind(2)
        images = torch.arange(len(boxes), device=device)[:, None]
        maps = torch.stack([first + images * height * width, height, width], 2).flatten(0, 1)
        scales = constant(tuple(float(layer.spatial_scale) for layer in layers), device)
        on_maps = boxes.flatten(0, 1) * scales[level, None]
        size, ratio = layers[0].output_size[0], max(layers[0].sampling_ratio, 0)
        return differentiable_pool(self._pixels, on_maps, maps, size, ratio).permute(0, 3, 1, 2)
