"""Predict by the batched heads, in CUDA graphs for the shapes that recur."""

import logging
from functools import partial
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.structures import InstanceData
from torch import Tensor

from swin_det.batched.graphs import PredictionGraphs
from swin_det.batched.packing import PackedImages, pack_images
from swin_det.batched.predicting import Found, TestSettings, detect
from swin_det.batched.support import graph_obstacle, prediction_obstacle, settings_obstacle
from swin_det.data.geometry.pasting import masks_in_boxes
from swin_det.inference.torch_predictor.inputs import UNRESIZED
from swin_det.inference.torch_predictor.model_view import MaskEncoder
from swin_det.models.bypass import is_unwatched
from swin_det.ops import kernels
from swin_det.ops.resizing import resize_bytes
from swin_det.ops.windows import Pair, pad_amount
from swin_det.plugin.amp import autocast_in
from swin_det.plugin.mask_head import whole_masks

_MAX_MASKS_IN_A_GRAPH = 512  # which makes one for every place that could hold an object
_MAX_PIXELS_IN_A_GRAPH = 2**21  # of an image. Larger ones keep a GPU busy without one.


class BatchedHeads:
    """Stands in for the `predict` of an R-CNN, which must not change while this is in use.

    Attributes:
        obstacle: The part of the model or the device that rules it out, if any.
        graph_obstacle: What rules out the graphs that were asked for, if anything.
    """

    def __init__(
        self, model: Any, execution: str, dtype: torch.dtype | None, logger: logging.Logger
    ) -> None:
        self._model, self._dtype, self.device = model, dtype, next(model.parameters()).device
        self.obstacle = prediction_obstacle(model)
        if execution == "auto" and (reason := kernels.unavailable_reason(self.device)):
            self.obstacle = self.obstacle or f"this device ({reason})"
        self._is_channels_last = self.obstacle is None and is_unwatched(model.backbone)
        self._graphs, self.graph_obstacle = None, None
        if execution != "batched" and self.obstacle is None:
            self.graph_obstacle = graph_obstacle(model, self.device)
            if self.graph_obstacle is None:
                self._graphs = PredictionGraphs(self.device, logger)

    def settings_of(self, view: Any) -> tuple[TestSettings, str | None]:
        """Return the settings of a view of the model, and the first that is not implemented."""
        settings = TestSettings(view.rpn_head.test_cfg, view.roi_head.test_cfg)
        return settings, settings_obstacle(settings, self._model.roi_head.with_mask)

    def pack(self, batch: dict[str, Any]) -> tuple[PackedImages, Pair | None]:
        """Return the images, and the size that the device is to give them, if any."""
        first = batch["data_samples"][0]
        if first.get(UNRESIZED):
            return pack_images(batch, 1), first.img_shape
        return pack_images(batch, self._model.data_preprocessor.pad_size_divisor), None

    def run(self, images: PackedImages, size: Pair | None, settings: TestSettings) -> Tensor:
        """Do the device's share of the work, and return the rows of `detect` on the host."""
        rows, work = None, partial(self._detect, size=size, settings=settings)
        if self._graphs and self._suits_graph(images, size, settings):
            rows = self._graphs.run(partial(work, trims=False), images, repr((size, settings)))
        if rows is None:
            rows = work(images.to(self.device), trims=True)
        return rows.cpu()

    def _suits_graph(self, images: PackedImages, size: Pair | None, settings: TestSettings) -> bool:
        masks = len(images.pixels) * settings.rcnn["max_per_img"] * self._model.roi_head.with_mask
        return (
            masks <= _MAX_MASKS_IN_A_GRAPH
            and prod(size or images.pixels.shape[2:]) <= _MAX_PIXELS_IN_A_GRAPH
            # A caller's own autocast would be baked in, with its cache of weights.
            and not torch.is_autocast_enabled(self.device.type)
        )

    def _detect(
        self, images: PackedImages, size: Pair | None, settings: TestSettings, trims: bool
    ) -> Tensor:
        if size is not None:
            divisor = self._model.data_preprocessor.pad_size_divisor
            below, right = (pad_amount(side, divisor) for side in size)
            resized = resize_bytes(images.pixels.permute(0, 2, 3, 1), size)
            pixels = F.pad(resized, (0, 0, 0, right, 0, below)).permute(0, 3, 1, 2)
            images = images._replace(pixels=pixels, pixel_sizes=images.image_sizes)
        with autocast_in(self._dtype, self.device):
            return detect(self._model, images, settings, self._is_channels_last, trims)

    def unpack(
        self, rows: Tensor, sample: Any, settings: TestSettings, encode: MaskEncoder | None
    ) -> Any:
        """Give an image's sample its `pred_instances`, in the pixels of the original image."""
        found, (height, width) = Found.of(rows), sample.ori_shape[:2]
        boxes = found.boxes / torch.tensor([*sample.scale_factor] * 2, dtype=torch.float32)
        sample.pred_instances = InstanceData(bboxes=boxes, scores=found.scores, labels=found.labels)
        if self._model.roi_head.with_mask:
            threshold = settings.rcnn["mask_thr_binary"]
            masks = masks_in_boxes(found.masks.numpy(), boxes.numpy(), (height, width), threshold)
            if encode:
                sample.pred_instances.masks = encode(masks, height, width)
            else:
                sample.pred_instances.masks = whole_masks(masks, len(boxes), height, width)
        return sample
