"""A trained model with all that predicting needs, rebuilt without running what its file holds."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.registry import DefaultScope
from torch import nn

from swin_det.choices import Plan, Request, RunRecord, View
from swin_det.config.apply import apply
from swin_det.config.checks import require_obeyed
from swin_det.config.classes import category_ids_of, takes_prompts
from swin_det.config.loading import config_errors
from swin_det.config.parts import use_our_parts
from swin_det.config.pixels import loading_step, resizing_steps
from swin_det.data.media.bit_depth import ValueRange
from swin_det.data.values import Id
from swin_det.inference.pixels import PixelReader
from swin_det.planning import saved
from swin_det.planning.building import build_for_inference
from swin_det.planning.trained import plan_predicting, read_detector, trained_config
from swin_det.planning.views import variety_in_training, views_of
from swin_det.plugin.loading import load_every_weight
from swin_det.prompts import names_in
from swin_det.weights.checkpoint import Checkpoint

from mmdet.registry import TRANSFORMS


class SavedModel(NamedTuple):
    model: nn.Module
    settings: Any  # the model's config
    classes: tuple[str, ...] = ()
    resizing: tuple[Any, ...] = ()  # the test pipeline's steps between loading and packing
    reader: PixelReader = PixelReader()
    category_ids: tuple[Id, ...] = ()  # one for each class
    threshold: float | None = None  # the score that validation chose
    record: RunRecord = RunRecord()  # of its training run
    # Those of `--tta`. A config's may be faulty, which matters only to one who asks for them.
    find_views: Callable[[], tuple[View, ...]] = tuple

    def with_resizing(self, steps: Sequence[Any]) -> "SavedModel":
        with DefaultScope.overwrite_default_scope("mmdet"):
            return self._replace(resizing=tuple(TRANSFORMS.build(step) for step in steps))

    def with_pipeline(
        self, dataset: dict[str, Any], value_range: ValueRange | None
    ) -> "SavedModel":
        """Return the same model, set to read and resize images as this data set's config does."""
        loading = {k: v for k, v in loading_step(dataset).items() if k != "type"}
        stem = next(module for module in self.model.modules() if isinstance(module, nn.Conv2d))
        reader = PixelReader(**loading, channels=stem.in_channels, value_range=value_range)
        return self._replace(reader=reader).with_resizing(resizing_steps(dataset))


def load_model(
    source: str | Path,
    config: str | Path | None = None,
    image_size: tuple[int, int] | None = None,
    max_detections: int | None = None,
    proposals: int | None = None,
) -> SavedModel:
    checkpoint = read_detector(source)
    request = Request(image_size=image_size, max_detections=max_detections, proposals=proposals)
    cfg = trained_config(checkpoint, config)
    require_obeyed(cfg, request.overrides, ["test"])
    return model_of(
        cfg, plan_predicting(cfg, request, checkpoint.record), checkpoint, config or source
    )


def model_of(cfg: Config, plan: Plan, checkpoint: Checkpoint | None, name: object) -> SavedModel:
    """Build the config's model. Without a checkpoint, it is untrained. Messages name `name`."""
    variety = variety_in_training(cfg, checkpoint)
    cfg = apply(cfg, plan)
    dataset = saved.dataset_for_testing(cfg, name)
    saved.drop_outside_references(cfg.model, resizing_steps(dataset))
    saved.keep_only_inference(cfg.model)
    use_our_parts(cfg.model)
    model, classes, threshold, record = build_for_inference(cfg, name), None, None, RunRecord()
    if checkpoint is not None:
        load_every_weight(model, checkpoint)
        classes, threshold, record = checkpoint.classes, checkpoint.threshold, checkpoint.record
    classes = tuple(map(str, classes or saved.classes_in(cfg, dataset)))
    if takes_prompts(cfg.model) and (names := names_in(cfg.model.prompt)) != classes:
        classes, threshold = names, None
    loaded = SavedModel(
        model,
        cfg.model,
        classes,
        category_ids=tuple(category_ids_of(classes, record.category_ids)),
        threshold=threshold,
        record=record,
        find_views=partial(views_of, cfg, variety),
    )
    with config_errors(f"Cannot build the test pipeline of {name}"):
        return loaded.with_pipeline(dataset, plan.record.value_range)
