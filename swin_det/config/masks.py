"""Adapt a config to the masks that the data has, or lacks."""

from typing import Any

from mmengine.config import Config

from swin_det.config.data import PHASES, metrics_of
from swin_det.config_dicts import datasets_of, nested_dicts, type_name
from swin_det.errors import InputError
from swin_det.plugin.dataset import keeps_labels_apart

# mmdet's transforms that move boxes, and leave masks behind or raise.
_MOVE_BOXES_ALONE = {"Mosaic", "MixUp", "RandomAffine", "RandomShift", "RandomCenterCropPad"}
_PLAIN_ROI_HEADS = ("StandardRoIHead", "CascadeRoIHead", "ContextRoIHead")
_PLAIN_MASK_HEADS = {"FCNMaskHead", "FewClassMaskHead"}


def wants_masks(cfg: Config) -> bool:
    return any(step.get("with_mask") for step in nested_dicts(cfg.get("train_dataloader")))


def steps_without_masks(cfg: Config) -> list[str]:
    steps = nested_dicts([cfg.get("train_dataloader"), cfg.get("custom_hooks")])
    return sorted(_MOVE_BOXES_ALONE.intersection(map(type_name, steps)))


def predicts_masks(model: dict[str, Any]) -> bool:
    return any(node.get("mask_head") or node.get("panoptic_head") for node in nested_dicts(model))


def allow_mask_forms(cfg: Config, has_rle: bool, lacks_some: bool) -> None:
    for node in nested_dicts([cfg.get("train_dataloader"), cfg.model]):
        if has_rle and node.get("poly2mask") is False:
            node["poly2mask"] = True  # or mmdet would skip every RLE mask
        if lacks_some and type_name(node) == "FCNMaskHead":
            node["type"] = "FewClassMaskHead"  # which leaves absent masks out of its loss


def require_optional_masks(cfg: Config, cause: str) -> None:
    """Refuse a model that cannot train without masks."""
    if (
        cfg.model.keys() & {"mask_head", "panoptic_head"}
        or "Mask" in type_name(cfg.model.get("roi_head") or {})
        or "loss_mask" in (cfg.model.get("bbox_head") or {})  # RTMDet-Ins
    ):
        raise InputError(
            f"{cause}, and {cfg.filename} cannot train without masks. Give it masks, or use a "
            "config such as mask_rcnn_swin_t_finetune or faster_rcnn_swin_t."
        )


def require_some_optional(cfg: Config) -> None:
    """Refuse a config that would take the box of an object with no mask for its mask."""
    roi_head = cfg.model.get("roi_head") or {}
    heads = {
        type_name(node) for node in nested_dicts(roi_head.get("mask_head")) if "num_classes" in node
    }
    obstacle = None
    if type_name(roi_head) not in _PLAIN_ROI_HEADS or not heads <= _PLAIN_MASK_HEADS:
        obstacle = type_name(roi_head or cfg.model)
    for dataset in datasets_of(cfg, "train"):
        if not keeps_labels_apart(list(map(type_name, dataset.get("pipeline", ())))):
            obstacle = "a pipeline that mixes images"
    if obstacle:
        raise InputError(
            f"Some objects have no mask, and {obstacle} would learn their boxes as masks. Give "
            "them masks, or use a config such as mask_rcnn_swin_t_finetune, which leaves them out "
            "of its mask loss."
        )


def drop_masks(cfg: Config) -> None:
    """Make it a detector of boxes alone."""
    roi_head = cfg.model.get("roi_head") or {}
    for key in ("mask_head", "mask_roi_extractor"):
        roi_head.pop(key, None)
    for phase in PHASES:
        for step in nested_dicts(cfg.get(f"{phase}_dataloader")):
            if step.get("with_mask"):
                step["with_mask"] = False
        for metric in metrics_of(cfg, phase):
            metric["metric"] = "bbox"


def has_semantic_head(cfg: Config) -> bool:
    """Return whether the model has the branch of HTC and SCNet that learns from stuff maps."""
    return bool((cfg.model.get("roi_head") or {}).get("semantic_head"))


def learns_stuff(cfg: Config) -> bool:
    return has_semantic_head(cfg) or _is_panoptic(cfg)


def _is_panoptic(cfg: Config) -> bool:
    return bool((cfg.model.get("panoptic_head") or {}).get("num_stuff_classes"))


def drop_stuff(cfg: Config) -> None:
    """Make it a detector that learns from instance labels alone."""
    if has_semantic_head(cfg):
        del cfg.model.roi_head["semantic_head"], cfg.model.roi_head["semantic_roi_extractor"]
    elif _is_panoptic(cfg):
        _keep_only_instances(cfg)
    for step in nested_dicts(cfg.get("train_dataloader")):
        if step.get("with_seg"):
            step["with_seg"] = False


def _keep_only_instances(cfg: Config) -> None:
    """Turn a panoptic MaskFormer or Mask2Former into its form for instance segmentation."""
    head = cfg.model.panoptic_head
    if weights := (head.get("loss_cls") or {}).get("class_weight"):
        head.loss_cls.class_weight = [*weights[: head.num_things_classes], weights[-1]]
    for node in nested_dicts(cfg.model):
        if "num_stuff_classes" in node:
            node["num_stuff_classes"] = 0
        if "pad_seg" in node:
            node["pad_seg"] = False
    cfg.model.test_cfg.update(panoptic_on=False, semantic_on=False, instance_on=True)
    for step in nested_dicts([cfg.get(f"{phase}_dataloader") for phase in PHASES]):
        if type_name(step) == "LoadPanopticAnnotations":
            step.update(type="LoadAnnotations", with_mask=True, with_seg=False)
    for phase in ("val", "test"):
        if cfg.get(f"{phase}_evaluator"):
            usual: dict[str, Any] = dict(type="NamedCocoMetric", metric=["bbox", "segm"])
            usual["ann_file"] = next(iter(datasets_of(cfg, phase)), {}).get("ann_file", "")
            cfg[f"{phase}_evaluator"] = next(iter(metrics_of(cfg, phase)), usual)
