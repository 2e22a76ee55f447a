"""The one place where a model is built from its config."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import is_distributed
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope

from swin_det.compat import assigners, mmdet_models
from swin_det.config.classes import set_class_count
from swin_det.config.loading import config_errors
from swin_det.config_dicts import nested_dicts, type_name
from swin_det.errors import InputError
from swin_det.weights.zoo import mmdet_configs

from mmdet.registry import MODELS

_NOT_MMDETS = {"embed_dim", "in_chans", "ape", "use_checkpoint", "arch"}


def build_model(model: dict[str, Any], scope: str | None = None) -> Any:
    model = deepcopy(model)  # some detectors write into their config
    for node in nested_dicts(model):
        if type_name(node) == "SwinTransformer" and (foreign := node.keys() & _NOT_MMDETS):
            raise InputError(
                f"The backbone has type='SwinTransformer', mmdet's class, which does not take "
                f"{', '.join(sorted(foreign))}. Use type='SwinBackbone', which does."
            )
        if type_name(node) == "MMSyncBN" and not is_distributed():  # it needs a process group
            node["type"] = "BN"
            node.pop("stats_mode", None)
    teacher = model.get("teacher_config")  # mmdet's own give it from the root of its repository
    if isinstance(teacher, str) and not Path(teacher).exists():
        model["teacher_config"] = str(mmdet_configs().parent / teacher)
    with DefaultScope.overwrite_default_scope(scope or "mmdet"):
        built = MODELS.build(model)
    if type_name(model.get("language_model") or {}) == "BertModel":
        mmdet_models.adapt_bert(built.language_model)
    mmdet_models.adapt_ssd(built)
    assigners.adapt_assigners(built)
    return built


def build_for_inference(cfg: Config, source: object) -> Any:
    """Build the model in evaluation mode, for one process. Messages name `source`."""
    with config_errors(f"Cannot build the model of {source}"):
        model = revert_sync_batchnorm(build_model(cfg.model, cfg.get("default_scope")))
    model.eval()  # a distilling detector's returns nothing
    return model


def weights_outline(model: dict[str, Any], class_count: int) -> dict[str, torch.Tensor]:
    """Return the names and shapes of the model's weights for this many classes, as meta tensors."""
    set_class_count(model := deepcopy(model), class_count)
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                return build_model(model).state_dict()
        except RuntimeError:  # a constructor reads a tensor's value, as mmdet's Swin does
            return {name: w.to("meta") for name, w in build_model(model).state_dict().items()}


def class_layers(model: dict[str, Any]) -> dict[str, int]:
    """Find the weights that have rows for each class, whatever their names, and count the rows."""
    two, three = weights_outline(model, 2), weights_outline(model, 3)
    rows = {
        name: len(three[name]) - len(two[name]) for name in two if name in three and two[name].ndim
    }
    return {name: count for name, count in rows.items() if count}
