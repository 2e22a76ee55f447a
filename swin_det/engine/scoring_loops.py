"""mmengine's loops for validating and testing, with their predictions made by a `Predictor`."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import TestLoop, ValLoop
from mmengine.runner.loops import _update_losses
from mmengine.structures import InstanceData

from swin_det.config_dicts import datasets_of
from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.inference.augmented import AugmentedPredictor
from swin_det.inference.base import Options, Predictor, TiledPredictor
from swin_det.inference.torch_predictor.inputs import Batch, of_equal_shapes
from swin_det.inference.torch_predictor.model_view import MaskEncoder
from swin_det.inference.torch_predictor.predictor import Running, TorchPredictor
from swin_det.inference.torch_predictor.saved_model import SavedModel
from swin_det.plugin.checkpointer import is_users_own
from swin_det.plugin.loading import unwrapped

from mmdet.evaluation import CocoMetric, DumpDetResults
from mmdet.registry import LOOPS


class DumpResults(DumpDetResults):
    """mmdet's, which also takes masks that are RLE already."""

    def process(self, data_batch: Any, data_samples: Any) -> None:
        for sample in data_samples:
            found = dict(sample.get("pred_instances", {}))
            if not isinstance(found.get("masks"), list):
                super().process(data_batch, [sample])
                continue
            masks = found.pop("masks")
            super().process(data_batch, [sample | dict(pred_instances=found)])
            self.results[-1]["pred_instances"]["masks"] = masks


class ScoringLoop:
    """What the two loops share. It comes before mmengine's class."""

    phase: str
    runner: Any
    dataloader: Any
    evaluator: Any
    fp16: bool

    def run(self) -> Any:
        try:
            return super().run()  # type: ignore[misc]
        finally:  # hooks may change the model before the next one, and training needs the memory
            for name in ("_predictor", "_image_predictor", "_encode"):
                vars(self).pop(name, None)

    @torch.no_grad()
    def run_iter(self, idx: int, data_batch: Batch) -> None:
        self.runner.call_hook(f"before_{self.phase}_iter", batch_idx=idx, data_batch=data_batch)
        outputs, losses = [], getattr(self, f"{self.phase}_loss")
        for batch in of_equal_shapes(data_batch):
            outputs += _update_losses(self.predict(batch), losses)[0]
        self.evaluator.process(data_samples=outputs, data_batch=data_batch)
        self.runner.call_hook(
            f"after_{self.phase}_iter", batch_idx=idx, data_batch=data_batch, outputs=outputs
        )

    def predict(self, batch: Batch) -> list[Any]:
        """Return the batch's samples with their `pred_instances`."""
        if self._gets_whole_images:
            return list(map(self._predict_whole, batch["inputs"], batch["data_samples"]))
        return self._predictor.predict_batch(batch, self._encode)

    @cached_property
    def _encode(self) -> MaskEncoder | None:
        """Other metrics, mmdet's drawing and a user's hooks need the masks as one tensor."""
        takes_rle = all(isinstance(m, CocoMetric | DumpResults) for m in self.evaluator.metrics)
        return _as_rle if takes_rle and not any(map(self._reads_masks, self.runner.hooks)) else None

    def _reads_masks(self, hook: Hook) -> bool:
        if not is_users_own(hook):
            return bool(getattr(hook, "draw", False))
        return f"after_{self.phase}_iter" in hook.get_triggered_stages()

    @cached_property
    def _dataset(self) -> dict[str, Any]:
        return next(iter(datasets_of(self.runner.cfg, self.phase)), {})

    @property
    def _tile(self) -> int | None:
        """The side of the tiles, if the data set leaves it to us to cut its images up."""
        return self._dataset.get("tile")

    @property
    def _gets_whole_images(self) -> bool:
        return bool(self._tile or self._dataset.get("whole_images"))

    @cached_property
    def _predictor(self) -> TorchPredictor:
        saved = SavedModel(unwrapped(self.runner.model), self.runner.cfg.model)
        if self._gets_whole_images:
            saved = saved._replace(classes=tuple(self.dataloader.dataset.metainfo["classes"]))
            saved = saved.with_pipeline(self._dataset, self.runner.plan.record.value_range)
        runner = self.runner
        running = Running(runner.plan.execution, self.fp16, f"{self.phase}_step", runner.logger)
        return TorchPredictor(saved, running)

    @cached_property
    def _image_predictor(self) -> Predictor:
        predictor: Predictor = self._predictor
        if views := self.runner.plan.views:
            predictor = AugmentedPredictor(self._predictor, views)
        return TiledPredictor(predictor, self._tile) if self._tile else predictor

    def _predict_whole(self, image: Any, sample: Any) -> Any:
        (found,) = self._image_predictor.predict([image], Options(warns_of_limit=False))
        columns = dict(bboxes=found.boxes, scores=found.scores, labels=found.labels)
        sample.pred_instances = InstanceData(**{k: torch.from_numpy(v) for k, v in columns.items()})
        if found.patches is not None:
            sample.pred_instances.masks = _as_rle(iter(found.patches), *found.size)
        return sample


class PredictorValLoop(ScoringLoop, ValLoop):
    phase = "val"


class PredictorTestLoop(ScoringLoop, TestLoop):
    phase = "test"


def with_predictor(loop: Any, ours: type[ScoringLoop]) -> Any:
    """Return a loop's config with our class in place of mmengine's, or beneath a custom one."""
    if not isinstance(loop, dict):
        return loop
    mmengines = ours.__bases__[-1]
    kind = loop.get("type", mmengines)
    kind = LOOPS.get(kind) if isinstance(kind, str) else kind
    if kind is mmengines:
        return dict(loop, type=ours)
    if isinstance(kind, type) and issubclass(kind, mmengines):
        return dict(loop, type=type(kind.__name__, (kind, ours), {}))
    return loop


def _as_rle(masks: Iterator[CroppedMask], height: int, width: int) -> list[dict[str, Any]]:
    return [mask.to_rle(height, width) for mask in masks]
