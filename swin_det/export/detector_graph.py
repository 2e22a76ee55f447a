"""A whole detector as a graph: on an image that is already resized, or on one of any size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_det.compat.mmdet_models import swaps_channels
from swin_det.data.geometry.pasting import paste_weights
from swin_det.data.media.bit_depth import ValueRange
from swin_det.export import heads
from swin_det.export.backbone_graph import BackboneGraph
from swin_det.export.boxes import Found
from swin_det.export.exportable import has_masks, plain_resize
from swin_det.export.onnx_ops import clamped, count_to, quotient, sizes_of
from swin_det.export.pooling import for_pooling
from swin_det.export.resizing import Fit
from swin_det.inference.torch_predictor.saved_model import SavedModel

_STRIPS = 4  # all of a photo's masks at once would take four times their size, as floats


class DetectorGraph(nn.Module):
    """With masks, both graphs end in the two tensors that `UNPASTED` names."""

    def __init__(self, saved: SavedModel, value_range: ValueRange | None) -> None:
        super().__init__()
        model: Any = saved.model
        self.model, self.backbone = model, BackboneGraph(model.backbone)
        self._value_range = value_range

    def forward(self, image: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        """[1, channels, H, W], red first, to boxes [N, 4], scores [N], labels [N] and, if the
        model has them, masks [N, H, W]."""
        if self._value_range is not None:
            low, high = self._value_range
            image = ((image - low) * (255 / (high - low))).clamp(0, 255).round()
        found, masks = self.detect(image, min_score, of_final_score=False)
        return self.outputs(found, masks, found.boxes, sizes_of(image)[2:])

    def detect(
        self, image: Tensor, min_score: Tensor, of_final_score: bool
    ) -> tuple[Found, Tensor | None]:
        """Return the objects and a spare, with their masks as the head gives them."""
        model, limits = self.model, limits_of(sizes_of(image)[2:])
        levels = model.neck(self.backbone(self._prepared(image)))
        if not hasattr(model, "roi_head"):
            return heads.one_stage(model, levels, limits, min_score, of_final_score), None
        boxes, levels = heads.proposals(model, levels, limits), for_pooling(model.neck, levels)
        found = heads.second_stage(model, levels, boxes, limits, min_score)
        return found, heads.mask_probabilities(model, levels, found) if has_masks(model) else None

    def outputs(
        self, found: Found, masks: Tensor | None, mask_boxes: Tensor, sides: Tensor
    ) -> tuple[Tensor, ...]:
        without_spare = tuple(column[:-1] for column in found)
        if masks is None:
            return without_spare
        return *without_spare, self._pasted(masks, mask_boxes, sides), masks, mask_boxes

    def _pasted(self, masks: Tensor, boxes: Tensor, sides: Tensor) -> Tensor:
        """Lay masks [N + 1, 28, 28] over their boxes, and drop the spare: [N, H, W]."""
        cells, strips = [torch.arange(int(side)).float() for side in masks.shape[1:]], []
        across = paste_weights(boxes[:, 0], boxes[:, 2], count_to(sides[1]).float()[None], cells[1])
        wide = masks @ across.transpose(1, 2)
        height = quotient(sides[0] + (_STRIPS - 1), _STRIPS)
        for strip in range(_STRIPS):
            rows = (count_to(height) + strip * height).float()[None]
            down = paste_weights(boxes[:, 1], boxes[:, 3], rows, cells[0])
            strips.append(down @ wide >= self.model.test_cfg.rcnn.mask_thr_binary)
        return torch.cat(strips, 1)[:-1, : sides[0]]

    def _prepared(self, image: Tensor) -> Tensor:
        settings, channels = self.model.data_preprocessor, self.model.backbone.spec.in_channels
        if not swaps_channels(settings) and channels >= 3:  # the model takes OpenCV's order
            image = image.index_select(1, torch.tensor([2, 1, 0, *range(3, channels)]))
        if hasattr(settings, "mean"):
            image = (image - settings.mean) / settings.std
        sides, step = sizes_of(image)[2:], settings.pad_size_divisor
        margins = quotient(sides + (step - 1), step) * step - sides
        return F.pad(image, (0, margins[1], 0, margins[0]), value=float(settings.pad_value))


class EndToEndGraph(nn.Module):
    def __init__(self, saved: SavedModel) -> None:
        super().__init__()
        step = plain_resize(saved)
        self.fit = Fit(step.scale, saved.reader, step.keep_ratio)
        self.detector = DetectorGraph(saved, None)

    def forward(self, image: Tensor, score: Tensor) -> tuple[Tensor, ...]:
        """[H, W, 3] RGB bytes and a minimum score, to what `DetectorGraph` gives."""
        sides, (resized, factors) = sizes_of(image.float())[:2], self.fit(image)
        found, masks = self.detector.detect(
            resized.permute(2, 0, 1)[None], score, of_final_score=True
        )
        boxes = found.boxes / limits_of(factors)
        within = found._replace(boxes=clamped(boxes, 0.0, limits_of(sides)))
        return self.detector.outputs(within, masks, boxes, sides)


def limits_of(sides: Tensor) -> Tensor:
    """A height and a width to the most that a box's left, top, right and bottom can be."""
    return sides.float()[torch.tensor([1, 0, 1, 0])]
