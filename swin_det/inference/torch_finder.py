"""Find the objects in an image with a checkpoint's model."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

import cv2
import numpy as np
import torch
from mmengine.dataset import pseudo_collate

from swin_det.config.caps import cap_of, final_nodes, lift_caps, query_count
from swin_det.config.loading import nested_dicts
from swin_det.data.patches import Patch
from swin_det.data.tiles import Instance
from swin_det.engine.large_masks import compact_masks
from swin_det.engine.process import overriding
from swin_det.errors import InputError
from swin_det.inference.options import Options, warn_of_cap
from swin_det.inference.saved_model import SavedModel

from mmdet.datasets.transforms import PackDetInputs

_MAX_MASK_SIDE = 4096  # mmdet gives each mask a canvas; past this, ours are enlarged after
_LOCKS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # apart, so that a Detector pickles


class TorchFinder:
    def __init__(self, saved: SavedModel, device: torch.device) -> None:
        self.model: Any = saved.model
        self.model.to(device)
        self._reader, self._resizing = saved.reader, saved.resizing
        self._test_cfg, self._queries = saved.settings.get("test_cfg"), query_count(saved.settings)
        heads = {name.rpartition(".")[2] for name, _ in self.model.named_modules()}
        self.has_masks = bool(heads & {"mask_head", "panoptic_head"})
        self.nms_iou = next((nms["iou_threshold"] for nms in _last_nms(self._test_cfg)), None)

    def check(self, options: Options) -> None:
        if options.max_detections is not None:
            lift_caps(deepcopy(self._test_cfg), options.max_detections, self._queries)

    @torch.no_grad()
    def find(self, images: Sequence[np.ndarray], options: Options) -> list[list[Instance]]:
        samples, inputs = [], list(map(self._packed, images))
        with (
            self._settings(options) as cap,
            compact_masks(self.model, lambda masks, *_: list(masks)),
        ):
            # Padding to a neighbour's size would change an image's features.
            for _, alike in groupby(inputs, lambda item: item["inputs"].shape):
                samples += self.model.test_step(pseudo_collate(list(alike)))
        found = [_unpacked(*pair, options.score) for pair in zip(samples, images, strict=True)]
        remedy = "the model's number of queries, which --max-detections cannot raise"
        if cap != self._queries:
            remedy = "and may hold more objects; raise --max-detections (max_detections=)"
        warn_of_cap(found, cap, remedy)
        return [sorted(items, key=lambda item: -item.score)[:cap] for items in found]

    @contextmanager
    def _settings(self, options: Options) -> Iterator[int | None]:
        """The heads read these from their `test_cfg`, so threads take turns. Yields the cap."""
        with _LOCKS.setdefault(self.model, threading.Lock()), ExitStack() as restore:
            test_cfg, cap = deepcopy(self._test_cfg), options.max_detections
            if cap is not None:
                lift_caps(test_cfg, cap, self._queries)
            for nms in _last_nms(test_cfg) if options.nms_iou is not None else ():
                nms["iou_threshold"] = options.nms_iou
            for module in self.model.modules():
                if (own := getattr(module, "test_cfg", None)) and isinstance(own, dict):
                    settings = deepcopy(_counterpart(own, self._test_cfg, test_cfg))
                    if "score_thr" in settings:  # so that no mask is made for what is then dropped
                        settings["score_thr"] = options.score
                    restore.enter_context(overriding(module, "test_cfg", settings))
            yield min(
                filter(None, (cap, cap_of(dict(test_cfg=test_cfg)), self._queries)), default=None
            )

    def _packed(self, image: np.ndarray) -> dict[str, Any]:
        height, width = image.shape[:2]
        shrink = min(_MAX_MASK_SIDE / max(height, width), 1)
        canvas = (max(round(width * shrink), 1), max(round(height * shrink), 1))
        pixels = self._reader.for_pipeline(image)
        if shrink < 1 and not any(type(s).__name__.endswith("Resize") for s in self._resizing):
            pixels = cv2.resize(pixels, canvas, interpolation=cv2.INTER_AREA)
        size = pixels.shape[:2]
        item: Any = dict(img=pixels, img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0))
        try:
            for step in self._resizing:
                item = step(item)
        except cv2.error as error:
            raise InputError(f"A {width}x{height} image is too thin. Use --tile.") from error
        factors = np.multiply(item["scale_factor"], np.divide(size[::-1], canvas))
        item.update(ori_shape=canvas[::-1], scale_factor=tuple(factors.tolist()))
        return PackDetInputs()(item)


def _last_nms(test_cfg: Any) -> list[dict[str, Any]]:
    """Not the RPN's. A DETR has none."""
    found = (node.get("nms") for node in final_nodes(test_cfg))
    return [nms for nms in found if isinstance(nms, dict) and "iou_threshold" in nms]


def _counterpart(node: Any, whole: Any, changed: Any) -> Any:
    """A head holds a copy of one part of the model's settings. Find that part in their new form."""
    pairs = zip(nested_dicts(whole), nested_dicts(changed), strict=True)
    return next((new for old, new in pairs if old == node), node)


def _unpacked(sample: Any, image: np.ndarray, score: float) -> list[Instance]:
    found = sample.pred_instances
    (height, width), (seen_height, seen_width) = image.shape[:2], sample.ori_shape
    across, down = width / seen_width, height / seen_height
    boxes = (found.bboxes.cpu().numpy() * ([across, down] * 2)).clip(0, [width, height] * 2)
    masks = found.get("masks", [None] * len(found))
    rows = zip(boxes, found.scores.tolist(), found.labels.tolist(), masks, strict=True)

    def patch(mask: Any) -> Patch | None:
        mask = Patch.of(mask.cpu().numpy()) if isinstance(mask, torch.Tensor) else mask
        return mask and mask.scaled(across, down)

    return [Instance(*row[:3], patch(row[3])) for row in rows if np.float32(row[1]) >= score]
