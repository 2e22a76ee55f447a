"""Find the objects in images with an mmdet model."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import groupby
from math import prod
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.dataset import pseudo_collate

from swin_det.config import limits
from swin_det.config.loading import config_errors
from swin_det.config_dicts import nested_dicts
from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.objects import Detection
from swin_det.errors import InputError
from swin_det.predictor.base import Options, finite, within_limit
from swin_det.predictor.detections import Detections
from swin_det.predictor.model_view import MaskEncoder, SettingsChange, view_of
from swin_det.predictor.saved_model import SavedModel

from mmdet.datasets.transforms import PackDetInputs
from mmdet.models.roi_heads.mask_heads import FCNMaskHead

Batch = dict[str, list[Any]]  # as a data loader gives it: "inputs" and "data_samples"

_MAX_WHOLE_IMAGE_PIXELS = 2**21  # a head such as Mask2Former's holds several floats for each


class TorchPredictor:
    """`predict` takes images. `predict_batch`, which it calls, takes a test pipeline's output."""

    def __init__(self, saved: SavedModel, step: str = "test_step") -> None:
        self.model: Any = saved.model
        self.classes, self._saved, self._step = saved.classes, saved, step
        self._test_cfg = saved.settings.get("test_cfg")
        self._queries = limits.query_count(saved.settings)
        self.nms_iou = next((nms["iou_threshold"] for nms in _last_nms(self._test_cfg)), None)
        names = {name.rpartition(".")[2] for name, _ in self.model.named_modules()}
        self.has_masks = bool(names & {"mask_head", "panoptic_head"})
        has_roi_masks = any(isinstance(module, FCNMaskHead) for module in self.model.modules())
        self._has_whole_image_masks = self.has_masks and not has_roi_masks

    def check(self, options: Options) -> None:
        self._test_cfg_with(options)

    def predict(self, images: Sequence[np.ndarray], options: Options) -> list[Detections]:
        test_cfg = self._test_cfg_with(options)
        change = partial(_settings_of_head, self._test_cfg, test_cfg, options.score)
        samples = []
        for batch in of_equal_shapes(pseudo_collate([self.packed(image) for image in images])):
            samples += self.predict_batch(batch, lambda masks, *_: list(masks), change)
        found = [self._unpacked(sample, options.score or 0) for sample in samples]
        return within_limit(found, options, *self.limit(options))

    def limit(self, options: Options) -> tuple[int | None, str]:
        """Return the most detections for an image, and what to tell a user who reaches that."""
        own_limit = limits.max_detections_of(dict(test_cfg=self._test_cfg_with(options)))
        limit = min(filter(None, (options.max_detections, own_limit, self._queries)), default=None)
        remedy = "and may hold more objects; raise --max-detections (max_detections=)"
        if limit == self._queries:
            remedy = "the model's number of queries, which --max-detections cannot raise"
        return limit, remedy

    def with_resizing(self, steps: Sequence[Any]) -> "TorchPredictor":
        """Return a predictor with the same model, that resizes images by these pipeline steps."""
        with config_errors("Cannot build the views of --tta"):
            return TorchPredictor(self._saved.with_resizing(steps), self._step)

    @torch.no_grad()
    def predict_batch(
        self, batch: Batch, encode: MaskEncoder | None, change: SettingsChange | None = None
    ) -> list[Any]:
        """Return the batch's samples with their `pred_instances`. On a large image, the masks are
        what `encode` makes of them; without it, they are always one tensor."""
        step = getattr(view_of(self.model, change, encode), self._step)
        if not (encode and self._has_whole_image_masks and _is_plain(batch)):
            return step(batch)
        originals = batch["data_samples"]
        reduced = [_at_size_seen(sample) for sample in originals]
        results = step(batch | dict(data_samples=reduced))
        for result, sample, original in zip(results, reduced, originals, strict=False):
            if sample is not original:
                _enlarge(result, original, encode)
        return results

    def _test_cfg_with(self, options: Options) -> Any:
        test_cfg = deepcopy(self._test_cfg)
        if options.max_detections is not None:
            limits.set_max_detections(test_cfg, options.max_detections, self._queries)
        if options.proposals is not None:
            limits.set_proposals(test_cfg, options.proposals)
        if options.nms_iou is not None:
            for nms in _last_nms(test_cfg):
                nms["iou_threshold"] = options.nms_iou
        return test_cfg

    def packed(self, image: np.ndarray) -> dict[str, Any]:
        """Return what the test pipeline would make of the image."""
        size, pixels = image.shape[:2], self._saved.reader.for_pipeline(image)
        item = dict(img=pixels, img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0))
        try:
            for step in self._saved.resizing:
                item = step(item)
        except cv2.error as error:
            raise InputError(f"A {size[1]}x{size[0]} image is too thin. Use --tile.") from error
        return PackDetInputs()(item)

    def _unpacked(self, sample: Any, min_score: float) -> Detections:
        found, (height, width) = sample.pred_instances, sample.ori_shape
        boxes = found.bboxes.float().cpu().numpy().clip(0, [width, height] * 2)
        masks, rows = found.get("masks", [None] * len(found)), []
        columns = (boxes, found.scores.tolist(), found.labels.tolist(), masks)
        for box, score, label, mask in zip(*columns, strict=True):
            if not np.float32(score) < min_score:  # NaN too, so that it is reported
                if isinstance(mask, torch.Tensor):
                    mask = CroppedMask.of(mask.cpu().numpy())
                rows.append(Detection(box, score, label, mask))
        return Detections.of(finite(rows), self.classes, (height, width), self.has_masks)


def of_equal_shapes(batch: Batch) -> Iterator[Batch]:
    """Split a batch where the images' shape changes. Padding an image to its neighbour's size would
    change its features, and so make the results depend on the batch size."""
    if not _is_plain(batch):
        yield batch
        return
    pairs = zip(batch["inputs"], batch["data_samples"], strict=True)
    for _, alike in groupby(pairs, lambda pair: pair[0].shape):
        inputs, samples = zip(*alike, strict=True)
        yield dict(inputs=list(inputs), data_samples=list(samples))


def _is_plain(batch: Any) -> bool:
    """Return whether it has one tensor for each image, and nothing that a custom part added."""
    if not (isinstance(batch, dict) and batch.keys() == {"inputs", "data_samples"}):
        return False
    return isinstance(batch["inputs"], list) and all(map(torch.is_tensor, batch["inputs"]))


def _last_nms(test_cfg: Any) -> list[dict[str, Any]]:
    """Return the settings of the last stage's NMS. A DETR has none."""
    found = (node.get("nms") for node in limits.final_settings(test_cfg))
    return [nms for nms in found if isinstance(nms, dict) and "iou_threshold" in nms]


def _settings_of_head(before: Any, after: Any, score: float | None, own: Any) -> Any:
    """A head holds a copy of one part of the model's `test_cfg`. Return that part's new form."""
    pairs = zip(nested_dicts(before), nested_dicts(after), strict=True)
    settings = deepcopy(next((new for old, new in pairs if old == own), own))
    if score is not None and "score_thr" in settings:  # no mask is made for what is then dropped
        settings["score_thr"] = score
    return settings


def _at_size_seen(sample: Any) -> Any:
    """For a large image that was shrunk, return a sample that asks for results at the new size."""
    size, factors = sample.ori_shape[:2], sample.get("scale_factor", (1.0, 1.0))
    if prod(size) <= _MAX_WHOLE_IMAGE_PIXELS or max(factors) >= 1:
        return sample
    reduced, seen = sample.clone(), (round(size[0] * factors[1]), round(size[1] * factors[0]))
    reduced.set_metainfo(dict(ori_shape=seen, scale_factor=(1.0, 1.0)))
    return reduced


def _enlarge(result: Any, original: Any, encode: MaskEncoder) -> None:
    """Bring what was found for `_at_size_seen(original)` to the image's own size."""
    found, (height, width) = result.pred_instances, original.ori_shape[:2]
    across, down = width / result.ori_shape[1], height / result.ori_shape[0]
    found.bboxes = found.bboxes * found.bboxes.new_tensor([across, down] * 2)
    masks = (CroppedMask.of(mask.cpu().numpy()).scaled(across, down) for mask in found.masks)
    found.masks = encode(masks, height, width)
    result.set_metainfo(dict(ori_shape=(height, width), scale_factor=original.scale_factor))
