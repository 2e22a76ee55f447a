"""Rebuild a trained model from its checkpoint alone, running nothing that the file holds."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from torch import nn

from swin_det.data.values import Id
from swin_det.errors import InputError
from swin_det.plugin.classes import nested_dicts, set_class_count
from swin_det.plugin.runner import load_every_weight
from swin_det.weights.reading import class_names, read_checkpoint, saved_config
from swin_det.workflows.config import blaming, load_config
from swin_det.workflows.config_data import datasets_of, drop_masks
from swin_det.workflows.config_scaling import set_image_size

from mmdet.datasets import CocoDataset
from mmdet.registry import MODELS, TASK_UTILS, TRANSFORMS

_UNREGISTERED_TYPES = ("nms", "soft_nms", "RoIAlign", "nearest", "bilinear")
_RESIZING = ("Resize", "FixScaleResize", "FixShapeResize", "Pad")
# These evaluate an argument, or run a config or a download that it names.
_UNSAFE_MODULES = (
    "tracking",
    "language_models",
    "kd_one_stage",
    ".lad",
    "rfsearch",
    "model.wrappers",
)
_NOT_FOR_PREDICTING = ("_scope_", "init_cfg", "pretrained", "batch_augments")


class SavedModel(NamedTuple):
    model: nn.Module
    resizing: list[Any]  # the test pipeline's steps between loading and packing
    classes: tuple[str, ...]
    category_ids: dict[str, Id]  # of the training data, where they are known


def load_model(
    checkpoint: str | Path,
    config: str | Path | None = None,
    image_size: tuple[int, int] | None = None,
) -> SavedModel:
    contents = read_checkpoint(checkpoint)
    trained, classes = saved_config(contents) or _config_in_text(contents), class_names(contents)
    if config is not None:
        cfg = load_config(config)
        image_size = image_size or trained.get("image_size")
        if classes:
            set_class_count(cfg.model, len(classes))
        if trained.get("boxes_only"):
            drop_masks(cfg)
    elif isinstance(trained.get("model"), dict):
        cfg = Config({k: trained.get(k) for k in ("model", "test_dataloader", "val_dataloader")})
    else:
        raise InputError(f"{checkpoint} does not say what model it is of. Give --config CONFIG.")

    with blaming(f"Cannot build the model of {config or checkpoint}"):
        if image_size:
            set_image_size(cfg, image_size)
        dataset = [*datasets_of(cfg, "test"), *datasets_of(cfg, "val")][0]
        resizing = [
            s for s in dataset["pipeline"] if not _name(s["type"]).startswith(("Load", "Pack"))
        ]
        if "train_cfg" in cfg.model:
            cfg.model.train_cfg = None
        for node in nested_dicts([cfg.model, resizing]):
            for key in _NOT_FOR_PREDICTING:
                node.pop(key, None)
        if config is None:
            _require_known_types(cfg.model, resizing, checkpoint)
        if cfg.model.backbone.type == "SwinTransformer":  # ours takes its arguments and weights
            cfg.model.backbone.type = "SwinBackbone"
        with DefaultScope.overwrite_default_scope("mmdet"):
            model = revert_sync_batchnorm(MODELS.build(cfg.model))
            steps = [TRANSFORMS.build(step) for step in resizing]
    load_every_weight(model, contents["state_dict"], str(checkpoint))

    names = classes or _classes_in_config(cfg, dataset)
    return SavedModel(
        model.eval(), steps, tuple(map(str, names)), dict(trained.get("category_ids") or ())
    )


def _classes_in_config(cfg: Config, dataset: dict[str, Any]) -> Sequence[Any]:
    """Numbers, if it names none."""
    heads = nested_dicts(cfg.model)
    count = max(head.get("num_classes") or head.get("num_things_classes") or 0 for head in heads)
    usual = CocoDataset.METAINFO if str(dataset.get("type")).endswith("CocoDataset") else {}
    names = (dataset.get("metainfo") or usual).get("classes", ())
    return names if len(names) == count else range(count)


def _require_known_types(model: Any, resizing: list[Any], checkpoint: str | Path) -> None:
    """A registry would import and call any dotted name, and mmcv evaluates the name of an NMS."""
    unknown = [step["type"] for step in resizing if _name(step["type"]) not in _RESIZING]
    unknown += [
        node["type"]
        for node in nested_dicts(model)
        if "type" in node and not _is_known(node["type"])
    ]
    if unknown:
        raise InputError(
            f"{checkpoint} names {unknown[0]!r}, which is not built on a checkpoint's word. If you "
            "trust the model, give its config with --config CONFIG."
        )


def _name(kind: Any) -> str:
    return str(kind).removeprefix("mmdet.")


def _is_known(kind: Any) -> bool:
    if kind in _UNREGISTERED_TYPES:
        return True
    name = _name(kind)
    for registry in (MODELS, MODELS.parent, TASK_UTILS):
        registry.import_from_location()
        if isinstance(kind, str) and name in registry.module_dict:
            return not any(
                part in registry.module_dict[name].__module__ for part in _UNSAFE_MODULES
            )
    return False


def _config_in_text(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """mmdet saves its config as `name = dict(...)` lines, which can be read as data."""

    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict":
            return dict(
                *map(value, node.args), **{str(k.arg): value(k.value) for k in node.keywords}
            )
        if isinstance(node, ast.List | ast.Tuple):
            return (list if isinstance(node, ast.List) else tuple)(map(value, node.elts))
        return ast.literal_eval(node)

    config = {}
    with suppress(SyntaxError, TypeError, ValueError, RecursionError):
        for line in ast.parse(checkpoint.get("meta", {}).get("cfg")).body:
            if isinstance(line, ast.Assign):
                with suppress(TypeError, ValueError):
                    config[ast.unparse(line.targets[0])] = value(line.value)
    return config
