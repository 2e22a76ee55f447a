"""Put our backbone and heads into a model's config."""

from typing import Any

from swin_det.config_dicts import type_name
from swin_det.constants import STOCK_SWINS
from swin_det.models.stock_code import is_known_code
from swin_det.plugin.backbone import SwinBackbone
from swin_det.plugin.detectors import ACCELERATED, PREFIX

from mmdet.registry import MODELS


def has_stock_swin(model: Any) -> bool:
    return type_name(model.get("backbone") or {}) in STOCK_SWINS


def is_swin_variant(node: Any) -> bool:
    """Return whether a dict stands for a user's subclass of our backbone that has been imported."""
    kind = MODELS.module_dict.get(type_name(node or {}))
    return isinstance(kind, type) and issubclass(kind, SwinBackbone) and not is_known_code(kind)


def has_mmdets_swin(model: Any) -> bool:
    return type_name(model.get("backbone") or {}) == "SwinTransformer"


def use_our_backbone(model: Any) -> None:
    """Put ours in place of mmdet's Swin. It takes the same arguments, and weights in any layout."""
    if has_mmdets_swin(model):
        model.backbone.type = "SwinBackbone"


def use_our_parts(model: Any) -> None:
    """Put our backbone and our faster heads in place of mmdet's."""
    use_our_backbone(model)
    if type_name(model) in ACCELERATED:
        model.type = PREFIX + type_name(model)


def set_pruning(model: Any, prunes: bool) -> None:
    """Say whether our backbone leaves out the stages after its last output."""
    backbone = model.get("backbone") or {}
    if not prunes:
        backbone.pop("prune_unused_stages", None)
    elif type_name(backbone) in ("SwinBackbone", "SwinV2Backbone"):
        backbone["prune_unused_stages"] = True
