"""Find the objects in images with an mmdet model."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy, deepcopy
from functools import partial
from math import prod
from threading import RLock
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from swin_det.batched.predicting import TestSettings
from swin_det.batched.support import describe_graph_obstacle, describe_obstacle
from swin_det.config import limits
from swin_det.config.classes import category_ids_of, takes_prompts
from swin_det.config.loading import config_errors
from swin_det.config.runtime import execution_on
from swin_det.config_dicts import nested_dicts
from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.objects import Detection
from swin_det.errors import InputError
from swin_det.inference.augmented import AugmentedPredictor
from swin_det.inference.base import Options, Predictor, finite, within_limit
from swin_det.inference.detections import Detections
from swin_det.inference.torch_predictor.batched import BatchedHeads
from swin_det.inference.torch_predictor.inputs import (
    Batch,
    is_plain,
    of_equal_shapes,
    packed,
    planar,
)
from swin_det.inference.torch_predictor.model_view import MaskEncoder, view_of
from swin_det.inference.torch_predictor.saved_model import SavedModel
from swin_det.log import logger
from swin_det.plugin.amp import autocast_in, mixed_dtype
from swin_det.plugin.mask_head import cropped_masks
from swin_det.prompts import Prompt, names_in, takes_no_prompt, with_words

from mmdet.models.roi_heads.mask_heads import FCNMaskHead

Value = TypeVar("Value")

_MAX_WHOLE_IMAGE_PIXELS = 2**21  # a head such as Mask2Former's holds several floats for each
# One thread at a time has the GPU, as each would need the memory, and graphs share their buffers.
_DEVICE_LOCK = RLock()
_MAX_PLANS = 32


class Running(NamedTuple):
    """How a model is run."""

    execution: str = "stock"  # as `execution_on` gives it
    amp: bool = False
    step: str = "test_step"
    logger: logging.Logger = logger


class _Plan(NamedTuple):
    """What follows from one set of options, worked out once."""

    view: Any  # of the model, for mmdet's heads
    encode: MaskEncoder | None
    settings: TestSettings | None  # for the batched heads, if the model allows those


class TorchPredictor:
    """`predict` takes images. `predict_batch`, which it calls, takes a test pipeline's output.

    The model's parts must not change while this is in use. Its weights may, in place.
    """

    def __init__(self, saved: SavedModel, running: Running = Running()) -> None:  # noqa: B008 (it cannot be changed)
        self.model: Any = saved.model
        self.classes, self._saved, self._running = saved.classes, saved, running
        self.reader, self.category_ids = saved.reader, saved.category_ids
        self.threshold, self.record = saved.threshold, saved.record
        self.device = next(self.model.parameters()).device
        self.device_type: str = self.device.type
        self._dtype = mixed_dtype(self.device) if running.amp else None
        self._told: set[str] = set()
        self._phrases: tuple[str, ...] = ()  # in place of a text model's own
        self._batched = self._batched_heads()
        self._plans: dict[tuple[Options | None, MaskEncoder | None], _Plan] = {}
        self._limits: dict[Options, tuple[int | None, str]] = {}
        self._test_cfg = saved.settings.get("test_cfg")
        self._queries = limits.query_count(saved.settings)
        self.nms_iou = next((nms["iou_threshold"] for nms in _last_nms(self._test_cfg)), None)
        names = {name.rpartition(".")[2] for name, _ in self.model.named_modules()}
        self.has_masks = bool(names & {"mask_head", "panoptic_head"})
        has_roi_masks = any(isinstance(module, FCNMaskHead) for module in self.model.modules())
        self._has_whole_image_masks = self.has_masks and not has_roi_masks

    def prompted(self, prompt: Prompt) -> "TorchPredictor":
        """Return a predictor with the same model, that finds the prompt's classes."""
        if not takes_prompts(self._saved.settings):
            raise takes_no_prompt()
        own, other = self._saved.settings["prompt"], copy(self)
        worded = with_words(names_in(prompt), own, prompt)
        other.classes, other._phrases = names_in(prompt), tuple(words for _, words in worded)
        other.category_ids = tuple(category_ids_of(other.classes, self.record.category_ids))
        if worded != tuple(map(tuple, own)):  # validation chose it for other words
            other.threshold = None
        self.model.language_model(other._phrases)  # words that it cannot take are refused now
        return other

    def check(self, options: Options) -> None:
        if takes_prompts(self._saved.settings) and not self.classes:
            raise InputError('This model finds what you name. Give --prompt "cat, dog" (prompt=).')
        self.limit(options)

    def predict(self, images: Sequence[np.ndarray], options: Options) -> list[Detections]:
        may_defer = self._plan_for(options, as_list).settings is not None
        items, samples = [packed(self._saved, image, may_defer) for image in images], []
        for item in items if self._phrases else ():
            item["data_samples"].set_metainfo(dict(phrases=self._phrases))
        whole = {key: [item[key] for item in items] for key in ("inputs", "data_samples")}
        for batch in of_equal_shapes(whole):
            samples += self.predict_batch(batch, as_list, options)
        found = [self._unpacked(sample, options.score or 0) for sample in samples]
        return within_limit(found, options, *self.limit(options))

    def augmented(self) -> Predictor:
        return AugmentedPredictor(self, self._saved.find_views())

    def limit(self, options: Options) -> tuple[int | None, str]:
        """Return the most detections for an image, and what to tell a user who reaches that."""
        return _remembered(self._limits, options, partial(self._limit, options))

    def with_resizing(self, steps: Sequence[Any]) -> "TorchPredictor":
        """Return a predictor with the same model, that resizes images by these pipeline steps."""
        other = copy(self)
        with config_errors("Cannot build the views of --tta"):
            other._saved = self._saved.with_resizing(steps)
        return other

    @torch.no_grad()
    def predict_batch(
        self, batch: Batch, encode: MaskEncoder | None, options: Options | None = None
    ) -> list[Any]:
        """Return the batch's samples with their `pred_instances`. The masks of RoI heads and of
        large images are what `encode` makes of them; without it, masks are always one tensor."""
        plan = self._plan_for(options, encode)
        if self._batched and plan.settings:
            if is_plain(batch) and not any(map(_is_odd, batch["data_samples"])):
                return self._by_batched_heads(self._batched, batch, plan.settings, encode)
            self._tell(describe_obstacle("a batch with flipped images, proposals or other parts"))
        with self._holding_device(), autocast_in(self._dtype, self.device):
            return self._by_mmdet(batch, plan)

    def _batched_heads(self) -> BatchedHeads | None:
        execution = self._running.execution
        if execution == "stock":
            return None
        heads = BatchedHeads(self.model, execution, self._dtype, self._running.logger)
        if heads.obstacle:
            self._tell(describe_obstacle(heads.obstacle))
            return None
        if heads.graph_obstacle:
            self._tell(describe_graph_obstacle(heads.graph_obstacle))
        return heads

    def _plan_for(self, options: Options | None, encode: MaskEncoder | None) -> _Plan:
        return _remembered(self._plans, (options, encode), partial(self._plan, options, encode))

    def _plan(self, options: Options | None, encode: MaskEncoder | None) -> _Plan:
        change = None
        if options:
            test_cfg = self._test_cfg_with(options)
            change = partial(_settings_of_head, self._test_cfg, test_cfg, options.score)
        view = view_of(self.model, change, encode, self._running.amp)
        if self._batched:
            settings, obstacle = self._batched.settings_of(view)
            if obstacle is None:
                return _Plan(view, encode, settings)
            self._tell(describe_obstacle(obstacle))
        return _Plan(view, encode, None)

    def _by_batched_heads(
        self, heads: BatchedHeads, batch: Batch, settings: TestSettings, encode: MaskEncoder | None
    ) -> list[Any]:
        images, size = heads.pack(batch)
        with self._holding_device():
            found = heads.run(images, size, settings)
        pairs = zip(found, batch["data_samples"], strict=True)
        return [heads.unpack(rows, sample, settings, encode) for rows, sample in pairs]

    def _by_mmdet(self, batch: Batch, plan: _Plan) -> list[Any]:
        step = getattr(plan.view, self._running.step)
        if not is_plain(batch):
            return step(batch)
        batch = batch | dict(inputs=list(map(planar, batch["inputs"])))
        if not (plan.encode and self._has_whole_image_masks):
            return step(batch)
        originals = batch["data_samples"]
        reduced = [_at_size_seen(sample) for sample in originals]
        results = step(batch | dict(data_samples=reduced))
        for result, sample, original in zip(results, reduced, originals, strict=False):
            if sample is not original:
                _enlarge(result, original, plan.encode)
            elif "masks" in (found := result.get("pred_instances", ())):
                found.masks = plan.encode(cropped_masks(found.masks), *original.ori_shape[:2])
        return results

    def _holding_device(self) -> AbstractContextManager[Any]:
        if self.device.type == "cuda":
            return _on_gpu(self.device)
        return _DEVICE_LOCK if self._batched else nullcontext()

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            is_asked = self._running.execution != "auto"
            self._running.logger.log(logging.WARNING if is_asked else logging.INFO, message)

    def _limit(self, options: Options) -> tuple[int | None, str]:
        own_limit = limits.max_detections_of(dict(test_cfg=self._test_cfg_with(options)))
        limit = min(filter(None, (options.max_detections, own_limit, self._queries)), default=None)
        remedy = "and may hold more objects; raise --max-detections (max_detections=)"
        if limit == self._queries:
            remedy = "the model's number of queries, which --max-detections cannot raise"
        return limit, remedy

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

    def _unpacked(self, sample: Any, min_score: float) -> Detections:
        found, (height, width) = sample.pred_instances, sample.ori_shape
        boxes = found.bboxes.float().cpu().numpy()
        masks, rows = found.get("masks", [None] * len(found)), []
        if isinstance(masks, torch.Tensor):
            masks = cropped_masks(masks)
        columns = (boxes, found.scores.tolist(), found.labels.tolist(), masks)
        for box, score, label, mask in zip(*columns, strict=True):
            if not np.float32(score) < min_score:  # NaN too, so that it is reported
                rows.append(Detection(box, score, label, mask))
        return Detections.of(finite(rows), self.classes, (height, width), self.has_masks)


def predictor_of(
    saved: SavedModel, device: torch.device, amp: bool = False, execution: str = "auto"
) -> TorchPredictor:
    running = Running(execution_on(device.type, execution), amp)
    return TorchPredictor(saved._replace(model=saved.model.to(device)), running)


@contextmanager
def _on_gpu(device: torch.device) -> Iterator[None]:
    with _DEVICE_LOCK, torch.cuda.device(device):  # each thread has its own current device
        yield


def _remembered(cache: dict[Any, Value], key: Any, make: Callable[[], Value]) -> Value:
    """`lru_cache` on a method would keep the predictor, and so the GPU's memory, alive."""
    if (value := cache.get(key)) is None:
        if len(cache) >= _MAX_PLANS:
            cache.clear()
        value = cache[key] = make()
    return value


def _is_odd(sample: Any) -> bool:
    return "proposals" in sample or bool(sample.get("flip"))


def as_list(masks: Iterator[CroppedMask], height: int, width: int) -> list[CroppedMask]:
    return list(masks)


def _last_nms(test_cfg: Any) -> list[dict[str, Any]]:
    """Return the settings of the last stage's NMS. A DETR has none."""
    found = (node.get("nms") for node in limits.final_settings(test_cfg))
    return [nms for nms in found if isinstance(nms, dict) and "iou_threshold" in nms]


def _settings_of_head(before: Any, after: Any, score: float | None, own: Any) -> Any:
    """A head holds a copy of one part of the model's `test_cfg`. Return that part's new form."""
    pairs = zip(nested_dicts(before), nested_dicts(after), strict=True)
    settings = deepcopy(next((new for old, new in pairs if old == own), own))
    # No mask is then made for what would be dropped. The second key is Mask2Former's.
    if score is not None and settings.keys() & {"score_thr", "max_per_image"}:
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
    masks = (mask.scaled(across, down) for mask in cropped_masks(found.masks))
    found.masks = encode(masks, height, width)
    result.set_metainfo(dict(ori_shape=(height, width), scale_factor=original.scale_factor))
