"""`--from`: adapt a config's model to a trained detector, so that all its weights are used."""

from copy import deepcopy
from typing import Any

from mmengine.config import Config

from swin_det.choices import Start
from swin_det.config.classes import COCO_NAMES, set_class_count, training_classes
from swin_det.config.limits import fit_to_queries
from swin_det.config.parts import is_swin_variant
from swin_det.config_dicts import nested_dicts
from swin_det.weights.checkpoint import plain

# What a head's outputs mean, which the shapes of its weights do not show.
_CONVENTIONS = ("anchor_generator", "bbox_coder")
_HEADS = ("rpn_head", "bbox_head", "roi_head")


def take_from_start(cfg: Config, start: Start) -> None:
    if start.replaces_model:
        _take_model(cfg, deepcopy(start.model))
    elif start.model is not None:
        take_conventions(cfg.model, start.model)


def conventions_of(model: Any) -> list[Any]:
    """Return the settings that say what a model's outputs mean."""
    return [node[key] for key in _CONVENTIONS for node in _heads_with(model, key)]


def _heads_with(model: Any, key: str) -> list[dict[str, Any]]:
    return [node for node in nested_dicts([model.get(head) for head in _HEADS]) if key in node]


def take_conventions(model: Any, other: Any) -> None:
    for key in _CONVENTIONS:
        ours, theirs = _heads_with(model, key), _heads_with(other, key)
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
    if is_swin_variant(recipe.backbone):  # it is what the run is about
        cfg.model.backbone = recipe.backbone
    if "rpn_head" in recipe:
        _keep_region_counts(cfg.model, recipe)
    else:
        _keep_way_of_training(cfg.model, recipe)
    set_class_count(cfg.model, len(training_classes(cfg) or COCO_NAMES))


def _keep_region_counts(model: Any, recipe: Any) -> None:
    model.train_cfg.rpn_proposal = recipe.train_cfg.rpn_proposal
    model.test_cfg.rpn.max_per_img = recipe.test_cfg.rpn.max_per_img
    for stage in nested_dicts(model.train_cfg.rcnn):
        if "sampler" in stage:
            stage["sampler"]["num"] = recipe.train_cfg.rcnn.sampler.num


def _keep_way_of_training(model: Any, recipe: Any) -> None:
    """Of a transformer, take only the layers and how its images are normalised."""
    pixels = {
        key: model.data_preprocessor[key]
        for key in model.data_preprocessor.keys() & {"mean", "std", "bgr_to_rgb"}
    }
    for key in recipe.keys() & {"train_cfg", "test_cfg", "dn_cfg", "data_preprocessor"}:
        model[key] = recipe[key]
    model.data_preprocessor.update(pixels)
    for head in recipe.keys() & {"bbox_head", "panoptic_head", "panoptic_fusion_head"}:
        for key in recipe[head]:
            if key.startswith("loss_") or key.endswith("_classes"):
                model[head][key] = recipe[head][key]
    fit_to_queries(model)
