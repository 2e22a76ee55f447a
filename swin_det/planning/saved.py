"""The config that a checkpoint holds or implies. It is vetted, so that it runs no code: a registry
would import and call any dotted name, and mmcv evaluates the name of an NMS."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_det.config.classes import COCO_NAMES, set_class_count, takes_prompts
from swin_det.config.loading import load_config
from swin_det.config.masks import predicts_masks
from swin_det.config.parts import is_swin_variant, set_pruning, use_our_parts
from swin_det.config.pixels import loading_step, resizing_steps
from swin_det.config.start import conventions_of, take_conventions
from swin_det.config_dicts import datasets_of, nested_dicts, own_modules, type_name
from swin_det.constants import CONFIGS
from swin_det.errors import InputError, some_of
from swin_det.log import logger
from swin_det.models.spec import ARCHS
from swin_det.planning.building import weights_outline
from swin_det.planning.earlier_lite import needs_plain_box_heads, use_plain_box_heads
from swin_det.weights.checkpoint import Checkpoint
from swin_det.weights.fitting import describe_mismatch
from swin_det.weights.layouts import find_swin, swin_prefixes, with_prefix
from swin_det.weights.zoo import AUTHORS

_SAVED_PARTS = ("model", "test_dataloader", "val_dataloader", "tta_pipeline")
_META_KEYS = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")
_COCO_VAL = dict(ann_file="annotations/instances_val2017.json", data_prefix=dict(img="val2017/"))
RESIZING_STEPS = (
    "Resize",
    "FixScaleResize",
    "FixShapeResize",
    "Pad",
    "RandomCenterCropPad",
    "AntialiasedResize",
)
# These would load other files, or build from another package's registry.
_OUTSIDE_REFERENCES = ("_scope_", "init_cfg", "pretrained")


def saved_config(checkpoint: Checkpoint) -> Config:
    """Return the config that a checkpoint implies, on our backbone. It has not been vetted."""
    if checkpoint.published and not checkpoint.published.is_on_hub:
        cfg = load_config(checkpoint.published.config)
    elif isinstance(checkpoint.config.get("model"), dict):
        cfg = Config({key: checkpoint.config.get(key) for key in _SAVED_PARTS})
    else:
        cfg = _fitting_config(checkpoint)
    drop_outside_references(cfg.model)
    use_our_parts(cfg.model)
    return cfg


def vetted_config(checkpoint: Checkpoint) -> Config | None:
    """Return the saved config, or None if it is unknown or its model has custom parts."""
    try:
        cfg = saved_config(checkpoint)
        _require_allowed(cfg.model, [], checkpoint)
    except InputError:
        return None
    return cfg


def vetted_conventions(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the model that a checkpoint states, if its anchors and box coding can be built."""
    model = checkpoint.stated_model
    try:
        _require_allowed(conventions_of(model or {}), [], checkpoint)
    except InputError:
        return None
    return model


def testing_config(checkpoint: Checkpoint) -> Config:
    """Return a config that tests a checkpoint. Only the model, its resizing and its data's paths
    come from the file."""
    own = saved_config(checkpoint)
    saved, model = dataset_for_testing(own, checkpoint.source), own.model
    resizing = resizing_steps(saved)
    keep_only_inference(model)
    drop_outside_references(resizing)
    _require_allowed(model, resizing, checkpoint)
    if checkpoint.published and "panoptic_on" in (model.get("test_cfg") or {}):
        model.test_cfg.update(panoptic_on=False, instance_on=True)

    pack = dict(type="PackDetInputs", meta_keys=_META_KEYS)
    dataset: dict[str, Any] = dict(data_root="data/coco/", **_COCO_VAL)
    if type_name(saved).endswith("CocoDataset"):
        keys = ("data_root", "ann_file", "data_prefix", "part", "covers_classes", "sets")
        dataset = {key: saved.get(key) for key in keys}
    dataset.update(type="NamedCocoDataset", test_mode=True)
    dataset["pipeline"] = [loading_step(saved), *resizing, pack]
    classes = checkpoint.classes or tuple(map(str, classes_in(own, saved)))
    dataset["metainfo"] = dict(classes=classes)
    file = str(Path(dataset["data_root"] or "", str(dataset["ann_file"])))
    kinds = ["bbox", "segm"] if predicts_masks(model) else ["bbox"]
    sampler = dict(type="DefaultSampler", shuffle=False)
    parts = dict(
        default_scope="mmdet",
        auto_workers=2,
        model=model,
        tta_pipeline=own.get("tta_pipeline"),  # vetted if it is used
        test_cfg=dict(type="TestLoop"),
        test_dataloader=dict(dataset=dataset, sampler=sampler, batch_size=1, num_workers=2),
        test_evaluator=dict(
            type="NamedCocoMetric", ann_file=file, metric=kinds, sets=dataset.get("sets")
        ),
    )
    return Config(parts, cfg_text="\n", filename=f"{Path(checkpoint.source).stem}.py")


def dataset_for_testing(cfg: Config, source: object) -> dict[str, Any]:
    dataset = next(iter([*datasets_of(cfg, "test"), *datasets_of(cfg, "val")]), {})
    if "pipeline" not in dataset:
        raise InputError(f"{source} has no test pipeline. Give a config that has one.")
    return dataset


def classes_in(cfg: Config, dataset: dict[str, Any]) -> Sequence[Any]:
    """Return the names of the model's classes, or their numbers if the config names none."""
    heads = nested_dicts(cfg.model)
    count = max(head.get("num_classes") or head.get("num_things_classes") or 0 for head in heads)
    usual = COCO_NAMES if type_name(dataset).endswith("CocoDataset") else ()
    names = (dataset.get("metainfo") or {}).get("classes") or usual
    return names if len(names) == count else range(count)


def keep_only_inference(model: dict[str, Any]) -> None:
    if "train_cfg" in model:
        model["train_cfg"] = None
    for node in nested_dicts(model):
        node.pop("batch_augments", None)


def drop_outside_references(*parts: Any) -> None:
    for node in nested_dicts(parts):
        for key in _OUTSIDE_REFERENCES:
            node.pop(key, None)


@cache
def allowed_types() -> frozenset[str]:
    text = (files("swin_det.config") / "allowed_types.txt").read_text("utf-8")
    return frozenset(re.sub("#.*", "", text).split())


def _require_allowed(model: Any, resizing: list[Any], checkpoint: Checkpoint) -> None:
    typed = [node for node in nested_dicts(model) if "type" in node and not is_swin_variant(node)]
    refused = [step for step in resizing if type_name(step) not in RESIZING_STEPS]
    refused += [node for node in typed if type_name(node) not in allowed_types()]
    if not refused:
        return
    message = (
        f"{checkpoint.source} names {refused[0].get('type')!r}, which could run code, so it is not "
        "built from a checkpoint alone. If you trust the model, give its config."
    )
    if modules := own_modules(checkpoint.config):
        message += (
            f" That needs the module {some_of(map(repr, modules))} beside it. Both are in the work "
            "folder of the run that wrote the checkpoint."
        )
    raise InputError(message)


def _fitting_config(checkpoint: Checkpoint) -> Config:
    """Return the first shipped config whose weights have the same names and shapes."""
    source, found = checkpoint.source, None
    if len(swin_prefixes(checkpoint.weights)) == 1:
        found = find_swin(checkpoint.weights, source)
    if found and found.others:
        weights = with_prefix(found.swin, "backbone.") | found.others
        class_count = len(checkpoint.classes or COCO_NAMES)
        width = len(found.swin["patch_embed.proj.weight"])
        names = [each.config for each in AUTHORS if each.config.endswith("3x")]
        names += sorted(path.stem for path in CONFIGS.glob("*.py") if path.stem not in names)
        for name in names:
            cfg = load_config(name)
            if takes_prompts(cfg.model):
                continue
            if (ARCHS[cfg.model.backbone.arch] | cfg.model.backbone)["embed_dims"] != width:
                continue
            set_pruning(cfg.model, checkpoint.is_pruned)
            if needs_plain_box_heads(cfg.model, checkpoint):
                use_plain_box_heads(cfg.model)
            if not describe_mismatch(weights_outline(cfg.model, class_count), weights):
                if checkpoint.stated_model is None and conventions_of(cfg.model):
                    raise InputError(
                        f"{source} holds no config. Its weights fit {name}, but their shapes do "
                        f"not show its anchors. If it was trained with {name}, give that as its "
                        "config: `--config CONFIG`, or `swin-det test CONFIG CHECKPOINT`."
                    )
                take_conventions(cfg.model, checkpoint.stated_model or {})
                set_class_count(cfg.model, class_count)
                logger.info(f"{source} holds no config of mmdet 3; its weights fit {name}.")
                return cfg
    raise InputError(
        f"{source} holds no config, and its weights fit no shipped one. Give its config: "
        "`--config CONFIG`, or `swin-det test CONFIG CHECKPOINT`."
    )
