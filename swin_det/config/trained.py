"""The config of a trained detector: the user's, the checkpoint's, or a shipped one that fits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_det.config.caps import raise_proposals, set_max_detections
from swin_det.config.classes import COCO_NAMES, set_class_count, set_classes
from swin_det.config.data import datasets_of
from swin_det.config.image_size import set_image_size
from swin_det.config.loading import is_config, load_config, nested_dicts
from swin_det.config.masks import drop_masks, drop_stuff, predicts_masks
from swin_det.config.model import weights_outline
from swin_det.config.vetting import drop_outside_references, require_allowed, type_name
from swin_det.constants import CONFIGS
from swin_det.errors import InputError, tell
from swin_det.models.spec import ARCHS
from swin_det.plugin.detectors import ACCELERATED, PREFIX
from swin_det.weights.checkpoint import Checkpoint, read_checkpoint
from swin_det.weights.fitting import describe_mismatch
from swin_det.weights.layouts import find_swin, swin_prefixes, with_prefix
from swin_det.weights.zoo import AUTHORS

_SAVED_PARTS = ("model", "test_dataloader", "val_dataloader")
_META_KEYS = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")
_COCO_VAL = dict(ann_file="annotations/instances_val2017.json", data_prefix=dict(img="val2017/"))


def read_detector(source: str | Path) -> Checkpoint:
    if is_config(source):
        raise InputError(
            f"{source} is a config, and a checkpoint is wanted here: a .pth file, or a name from "
            "`swin-det models`."
        )
    if str(source).lower().endswith(".onnx"):
        raise InputError(
            f"{source} is an ONNX file, and a checkpoint is wanted here. To score an end-to-end "
            "file, run `swin-det predict --score 0.05 --ids LABELS.json`, then `swin-det eval`."
        )
    checkpoint = read_checkpoint(source)
    if checkpoint.published:  # some files list no classes, and panoptic ones list stuff too
        checkpoint.meta["dataset_meta"] = dict(classes=COCO_NAMES)
    return checkpoint


def config_for(
    checkpoint: Checkpoint, config: str | Path | None, image_size: tuple[int, int] | None
) -> Config:
    """With the training run's choices applied. `image_size` takes precedence over that run's."""
    if config is None:
        cfg = _for_testing(own_config(checkpoint), checkpoint)
    else:
        cfg, image_size = load_config(config), image_size or checkpoint.choices.image_size
        if checkpoint.choices.boxes_only:
            drop_masks(cfg)
        if not any(".semantic_head." in name for name in checkpoint.weights):
            drop_stuff(cfg)
        if checkpoint.classes:
            set_classes(cfg, checkpoint.classes)
        if checkpoint.choices.max_detections:
            set_max_detections(cfg, checkpoint.choices.max_detections)
        if checkpoint.choices.proposals:
            raise_proposals(cfg, checkpoint.choices.proposals)
    if image_size:
        set_image_size(cfg, image_size)
    return cfg


def own_config(checkpoint: Checkpoint) -> Config:
    """The config that a checkpoint implies, on our backbone. Its model has not been vetted."""
    if checkpoint.published:
        cfg = load_config(checkpoint.published.config)
    elif isinstance(checkpoint.config.get("model"), dict):
        cfg = Config({key: checkpoint.config.get(key) for key in _SAVED_PARTS})
    else:
        cfg = _fitting_config(checkpoint)
    drop_outside_references(cfg.model)
    use_our_parts(cfg)
    return cfg


def use_our_parts(cfg: Config) -> None:
    """They take the arguments and the weights of mmdet's."""
    if type_name(cfg.model) in ACCELERATED:
        cfg.model.type = PREFIX + type_name(cfg.model)
    if type_name(cfg.model.get("backbone") or {}) == "SwinTransformer":
        cfg.model.backbone.type = "SwinBackbone"


def dataset_for_testing(cfg: Config, source: object) -> dict[str, Any]:
    dataset = next(iter([*datasets_of(cfg, "test"), *datasets_of(cfg, "val")]), {})
    if "pipeline" not in dataset:
        raise InputError(f"{source} has no test pipeline. Give a config that has one.")
    return dataset


def loading_step(dataset: dict[str, Any]) -> dict[str, Any]:
    """The pipeline's first step, with those options that decide the pixels."""
    steps = (s for s in dataset["pipeline"] if type_name(s) in ("LoadImageFromFile", "LoadPhoto"))
    step: Any = next(steps, {})
    options = {key: step[key] for key in step.keys() & {"to_float32", "color_type"}}
    return dict(options, type="LoadImageFromFile")


def resizing_steps(dataset: dict[str, Any]) -> list[Any]:
    """The pipeline's steps between loading and packing."""
    return [s for s in dataset["pipeline"] if not type_name(s).startswith(("Load", "Pack"))]


def classes_in(cfg: Config, dataset: dict[str, Any]) -> Sequence[Any]:
    """Numbers, if it names none."""
    heads = nested_dicts(cfg.model)
    count = max(head.get("num_classes") or head.get("num_things_classes") or 0 for head in heads)
    usual = COCO_NAMES if type_name(dataset).endswith("CocoDataset") else ()
    names = (dataset.get("metainfo") or {}).get("classes") or usual
    return names if len(names) == count else range(count)


def _for_testing(own: Config, checkpoint: Checkpoint) -> Config:
    """Only the model, its resizing and its data's paths are taken over; the rest is ours."""
    saved, model = dataset_for_testing(own, checkpoint.source), own.model
    resizing = resizing_steps(saved)
    keep_only_inference(model)
    drop_outside_references(resizing)
    require_allowed(model, resizing, checkpoint.source)
    if checkpoint.published and "panoptic_on" in (model.get("test_cfg") or {}):
        model.test_cfg.update(panoptic_on=False, instance_on=True)

    pack = dict(type="PackDetInputs", meta_keys=_META_KEYS)
    dataset: dict[str, Any] = dict(data_root="data/coco/", **_COCO_VAL)
    if type_name(saved).endswith("CocoDataset"):
        keys = ("data_root", "ann_file", "data_prefix", "part", "covers_classes")
        dataset = {key: saved.get(key) for key in keys}
    dataset.update(type="NamedCocoDataset", test_mode=True)
    dataset["pipeline"] = [loading_step(saved), *resizing, pack]
    dataset["metainfo"] = dict(
        classes=checkpoint.classes or tuple(map(str, classes_in(own, saved)))
    )
    file = str(Path(dataset["data_root"] or "", str(dataset["ann_file"])))
    kinds = ["bbox", "segm"] if predicts_masks(model) else ["bbox"]
    sampler = dict(type="DefaultSampler", shuffle=False)
    parts = dict(
        default_scope="mmdet",
        auto_workers=2,
        model=model,
        test_cfg=dict(type="TestLoop"),
        test_dataloader=dict(dataset=dataset, sampler=sampler, batch_size=1, num_workers=2),
        test_evaluator=dict(type="NamedCocoMetric", ann_file=file, metric=kinds),
    )
    return Config(parts, cfg_text="\n", filename=f"{Path(checkpoint.source).stem}.py")


def keep_only_inference(model: dict[str, Any]) -> None:
    if "train_cfg" in model:
        model["train_cfg"] = None
    for node in nested_dicts(model):
        node.pop("batch_augments", None)


def _fitting_config(checkpoint: Checkpoint) -> Config:
    """The first shipped config whose weights have the same names and shapes."""
    source = checkpoint.source
    if len(swin_prefixes(checkpoint.weights)) == 1:
        found = find_swin(checkpoint.weights, source)
        weights = with_prefix(found.swin, "backbone.") | found.others
        class_count = len(checkpoint.classes or COCO_NAMES)
        width = len(found.swin["patch_embed.proj.weight"])
        names = [each.config for each in AUTHORS if each.config.endswith("3x")]
        names += sorted(path.stem for path in CONFIGS.glob("*.py") if path.stem not in names)
        for name in names if found.others else ():
            cfg = load_config(name)
            if (ARCHS[cfg.model.backbone.arch] | cfg.model.backbone)["embed_dims"] != width:
                continue
            if not describe_mismatch(weights_outline(cfg.model, class_count), weights):
                set_class_count(cfg.model, class_count)
                tell(f"{source} holds no config; its weights fit {name}.")
                return cfg
    raise InputError(
        f"{source} holds no config, and its weights fit no shipped one. Give its config: "
        "`--config CONFIG`, or `swin-det test CONFIG CHECKPOINT`."
    )
