"""Fit a config to the masks that the data has, or lacks."""

from collections.abc import Sequence
from typing import Any

from mmengine.config import Config

from swin_det.config.data import PHASES, metrics_of
from swin_det.config.loading import nested_dicts
from swin_det.config.vetting import type_name
from swin_det.data.annotations import Annotations
from swin_det.errors import InputError

# mmdet's transforms that move boxes, and leave masks behind or raise.
_MOVE_BOXES_ALONE = {"Mosaic", "MixUp", "RandomAffine", "RandomShift", "RandomCenterCropPad"}


def wants_masks(cfg: Config) -> bool:
    return any(step.get("with_mask") for step in nested_dicts(cfg.get("train_dataloader")))


def steps_without_masks(cfg: Config) -> list[str]:
    steps = nested_dicts([cfg.get("train_dataloader"), cfg.get("custom_hooks")])
    return sorted(_MOVE_BOXES_ALONE.intersection(map(type_name, steps)))


def predicts_masks(model: dict[str, Any]) -> bool:
    return any(node.get("mask_head") or node.get("panoptic_head") for node in nested_dicts(model))


def fit_to_mask_forms(cfg: Config, labels: Sequence[Annotations]) -> None:
    forms = {type(i["segmentation"]) for each in labels for i in each.instances if not i["iscrowd"]}
    for node in nested_dicts([cfg.get("train_dataloader"), cfg.model]):
        if dict in forms and node.get("poly2mask") is False:
            node["poly2mask"] = True  # or mmdet would skip every RLE mask
        if type(None) in forms and node.get("type") == "FCNMaskHead":
            node["type"] = "FewClassMaskHead"  # which leaves absent masks out of its loss


def drop_masks(cfg: Config, cause: str = "The data has boxes alone") -> None:
    """Make a detector of boxes alone. `test` and `predict` learn of it through the checkpoint."""
    roi_head = cfg.model.get("roi_head") or {}
    if (
        cfg.model.keys() & {"mask_head", "panoptic_head"}
        or "Mask" in roi_head.get("type", "")
        or "loss_mask" in (cfg.model.get("bbox_head") or {})  # RTMDet-Ins
    ):
        raise InputError(
            f"{cause}, and {cfg.filename} cannot train without masks. Give it masks, or use a "
            "config such as mask_rcnn_swin_t_finetune or faster_rcnn_swin_t."
        )
    for key in ("mask_head", "mask_roi_extractor"):
        roi_head.pop(key, None)
    for phase in PHASES:
        for step in nested_dicts(cfg.get(f"{phase}_dataloader")):
            if step.get("with_mask"):
                step["with_mask"] = False
        for metric in metrics_of(cfg, phase):
            metric["metric"] = "bbox"
    cfg.boxes_only = True


def drop_stuff(cfg: Config) -> bool:
    """Remove the semantic branch of HTC or SCNet, if there is one. It learns from stuff maps."""
    roi_head = cfg.model.get("roi_head") or {}
    if not roi_head.get("semantic_head"):
        return False
    del roi_head["semantic_head"], roi_head["semantic_roi_extractor"]
    for step in nested_dicts(cfg.get("train_dataloader")):
        if step.get("with_seg"):
            step["with_seg"] = False
    return True
