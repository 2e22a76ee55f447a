"""A trained model with all that predicting needs, rebuilt without running what its file holds."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.registry import DefaultScope
from torch import nn

from swin_det.config import saved
from swin_det.config.apply import apply
from swin_det.config.classes import category_ids_of
from swin_det.config.loading import config_errors
from swin_det.config.model import build_for_inference, use_our_parts
from swin_det.config.pixels import loading_step, resizing_steps
from swin_det.config.trained import read_detector, resolve_predicting, trained_config
from swin_det.config.views import views_of
from swin_det.data.values import Id
from swin_det.plugin.loading import load_every_weight
from swin_det.predictor.pixels import PixelReader
from swin_det.run_spec import RunSpec, View
from swin_det.weights.checkpoint import Checkpoint

from mmdet.registry import TRANSFORMS


class SavedModel(NamedTuple):
    model: nn.Module
    settings: Any  # the model's config
    classes: tuple[str, ...] = ()
    resizing: tuple[Any, ...] = ()  # the test pipeline's steps between loading and packing
    reader: PixelReader = PixelReader()
    category_ids: tuple[Id, ...] = ()  # one for each class
    tile: int | None = None  # that of training
    threshold: float | None = None  # the score that validation chose
    trained: RunSpec = RunSpec()  # the choices of its training run
    # Those of `--tta`. A config's may be faulty, which matters only to one who asks for them.
    find_views: Callable[[], tuple[View, ...]] = tuple

    def with_resizing(self, steps: Sequence[Any]) -> "SavedModel":
        with DefaultScope.overwrite_default_scope("mmdet"):
            return self._replace(resizing=tuple(TRANSFORMS.build(step) for step in steps))

    def with_pipeline(self, dataset: dict[str, Any], spec: RunSpec) -> "SavedModel":
        """Return the same model, set to read and resize images as this data set's config does."""
        loading = {k: v for k, v in loading_step(dataset).items() if k != "type"}
        stem = next(module for module in self.model.modules() if isinstance(module, nn.Conv2d))
        reader = PixelReader(**loading, channels=stem.in_channels, value_range=spec.value_range)
        return self._replace(reader=reader, tile=spec.tile).with_resizing(resizing_steps(dataset))


def load_model(
    source: str | Path,
    config: str | Path | None = None,
    image_size: tuple[int, int] | None = None,
    max_detections: int | None = None,
    proposals: int | None = None,
) -> SavedModel:
    checkpoint = read_detector(source)
    flags = RunSpec.of_flags(
        image_size=image_size, max_detections=max_detections, proposals=proposals
    )
    return model_of(trained_config(checkpoint, config), flags, checkpoint, config or source)


def model_of(
    cfg: Config, flags: RunSpec, checkpoint: Checkpoint | None, name: object
) -> SavedModel:
    """Build the config's model. Without a checkpoint, it is untrained. Messages name `name`."""
    spec = resolve_predicting(cfg, flags, checkpoint) if checkpoint else flags
    cfg = apply(cfg, spec)
    dataset = saved.dataset_for_testing(cfg, name)
    saved.drop_outside_references(cfg.model, resizing_steps(dataset))
    model, classes, threshold = _build(cfg, name), None, None
    if checkpoint is not None:
        load_every_weight(model, checkpoint)
        classes, threshold = checkpoint.classes, checkpoint.threshold
    classes = tuple(map(str, classes or saved.classes_in(cfg, dataset)))
    loaded = SavedModel(
        model,
        cfg.model,
        classes,
        category_ids=tuple(category_ids_of(classes, spec.category_ids)),
        threshold=threshold,
        trained=checkpoint.spec if checkpoint else RunSpec(),
        find_views=partial(views_of, cfg, spec.no_flip),
    )
    with config_errors(f"Cannot build the test pipeline of {name}"):
        return loaded.with_pipeline(dataset, spec)


def _build(cfg: Config, name: object) -> nn.Module:
    saved.keep_only_inference(cfg.model)
    use_our_parts(cfg.model)
    return build_for_inference(cfg, name)
