"""`--from`: adapt a config's model to a trained detector, so that all its weights are used."""

from copy import deepcopy
from typing import Any

from mmengine.config import Config

from swin_det.config.classes import COCO_NAMES, set_class_count, training_classes
from swin_det.config.loading import config_errors
from swin_det.config.model import class_layers, weights_outline
from swin_det.config_dicts import nested_dicts
from swin_det.run_spec import Start
from swin_det.weights.checkpoint import Checkpoint, plain
from swin_det.weights.fitting import describe_mismatch, is_past_stage
from swin_det.weights.layouts import (
    BIAS_TABLE,
    Weights,
    find_swin,
    stage_count,
    swin_prefixes,
    under_prefix,
    with_prefix,
)

_COCO_ANCHOR_SCALES = [8]
# What a head's outputs mean, which the shapes of its weights do not show.
_CONVENTIONS = ("anchor_generator", "bbox_coder")
_HEADS = ("rpn_head", "bbox_head", "roi_head")


def take_from_start(cfg: Config, start: Start) -> None:
    if start.replaces_model:
        _take_model(cfg, deepcopy(start.model))
    elif start.model is not None:
        _take_conventions(cfg.model, start.model)
    else:  # with one anchor for each ratio, it is taken for one of the published detectors
        anchors = (cfg.model.get("rpn_head") or {}).get("anchor_generator") or {}
        if len(anchors.get("scales", ())) > 1 and start.anchors == len(anchors["ratios"]):
            anchors["scales"] = _COCO_ANCHOR_SCALES


def _take_conventions(model: Any, other: Any) -> None:
    for key in _CONVENTIONS:
        ours, theirs = (
            [node for node in nested_dicts([each.get(head) for head in _HEADS]) if key in node]
            for each in (model, other)
        )
        if len(ours) == len(theirs):
            for node, their_node in zip(ours, theirs, strict=True):
                if plain(node[key]) != plain(their_node[key]):
                    node[key] = deepcopy(their_node[key])


def _take_model(cfg: Config, model: Any) -> None:
    """Replace the model. What makes the recipe's steps cheap stays: frozen stages, and few
    proposals and samples."""
    recipe, cfg.model = cfg.model, model
    kept = recipe.backbone.keys() & {"frozen_stages", "with_cp", "attention"}
    cfg.model.backbone.update({key: recipe.backbone[key] for key in kept})
    cfg.model.train_cfg.rpn_proposal = recipe.train_cfg.rpn_proposal
    cfg.model.test_cfg.rpn.max_per_img = recipe.test_cfg.rpn.max_per_img
    for stage in nested_dicts(cfg.model.train_cfg.rcnn):
        if "sampler" in stage:
            stage["sampler"]["num"] = recipe.train_cfg.rcnn.sampler.num
    set_class_count(cfg.model, len(training_classes(cfg) or COCO_NAMES))


def describe_misfit(cfg: Config, checkpoint: Checkpoint) -> str:
    """Say how the weights differ from those of the config's model; empty if they fit. Classes and
    windows may differ, and either side may lack the mask branch."""
    with config_errors(f"Cannot build the model of {cfg.filename}"):
        wanted = weights_outline(cfg.model, len(checkpoint.classes or COCO_NAMES))
        free = class_layers(cfg.model) if checkpoint.classes is None else {}
    given = checkpoint.weights
    if len(swin_prefixes(given)) == 1:
        found = find_swin(given, checkpoint.source)
        swin = found.swin
        if (cfg.model.get("backbone") or {}).get("prune_unused_stages"):
            stages = stage_count(under_prefix(wanted, "backbone."))
            swin = {name: value for name, value in swin.items() if not is_past_stage(name, stages)}
        given = with_prefix(swin, "backbone.") | found.others
    both_have_masks = all(any(".mask_head." in name for name in each) for each in (wanted, given))

    def compared(weights: Weights) -> Weights:
        names = (name for name in weights if name not in free and not name.endswith(BIAS_TABLE))
        return {k: weights[k] for k in names if both_have_masks or ".mask_head." not in k}

    return describe_mismatch(compared(wanted), compared(given))
