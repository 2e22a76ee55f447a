"""Rebuild a trained model from its checkpoint, running nothing that the file holds."""

from pathlib import Path
from typing import Any, NamedTuple

from mmengine.registry import DefaultScope
from torch import nn

from swin_det.config import trained
from swin_det.config.caps import set_max_detections
from swin_det.config.classes import category_ids_of
from swin_det.config.loading import config_errors
from swin_det.config.model import build_for_inference
from swin_det.config.vetting import drop_outside_references
from swin_det.data.values import Id
from swin_det.engine.loading import load_every_weight
from swin_det.inference.pixels import PixelReader

from mmdet.registry import TRANSFORMS


class SavedModel(NamedTuple):
    model: nn.Module
    resizing: list[Any]  # the test pipeline's steps between loading and packing
    classes: tuple[str, ...]
    category_ids: list[Id]  # one for each class
    settings: Any  # the model's config
    reader: PixelReader = PixelReader()
    tile: int | None = None  # that of training
    threshold: float | None = None  # the score that validation chose


def load_model(
    source: str | Path,
    config: str | Path | None = None,
    image_size: tuple[int, int] | None = None,
    max_detections: int | None = None,
) -> SavedModel:
    checkpoint, name = trained.read_detector(source), config or source
    cfg = trained.config_for(checkpoint, config, image_size)
    if max_detections is not None:
        set_max_detections(cfg, max_detections)
    dataset = trained.dataset_for_testing(cfg, name)
    resizing = trained.resizing_steps(dataset)
    trained.keep_only_inference(cfg.model)
    trained.use_our_parts(cfg)
    drop_outside_references(cfg.model, resizing)
    model = build_for_inference(cfg, name)
    scope = DefaultScope.overwrite_default_scope("mmdet")
    with config_errors(f"Cannot build the test pipeline of {name}"), scope:
        steps = [TRANSFORMS.build(step) for step in resizing]
    load_every_weight(model, checkpoint)
    classes = tuple(map(str, checkpoint.classes or trained.classes_in(cfg, dataset)))
    category_ids = category_ids_of(classes, checkpoint.choices.category_ids)
    loading = {k: v for k, v in trained.loading_step(dataset).items() if k != "type"}
    stem = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    reader = PixelReader(
        **loading, channels=stem.in_channels, value_range=checkpoint.choices.value_range
    )
    chosen = (checkpoint.choices.tile, checkpoint.threshold)
    return SavedModel(model, steps, classes, category_ids, cfg.model, reader, *chosen)
