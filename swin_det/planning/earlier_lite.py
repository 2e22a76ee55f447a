"""Give the lite recipe back its earlier parts, for a checkpoint that was trained with those.

In earlier releases, lite had mmdet's own box heads and AdamW. Users' configs inherit from
it, so the parts are found by their types, whatever the config's name.
"""

from typing import Any

from mmengine.config import Config

from swin_det.config_dicts import nested_dicts, type_name
from swin_det.weights.checkpoint import Checkpoint

_PLAIN_TYPES = dict(EdgeBBoxHead="ConvFCBBoxHead", ContextRoIHead="CascadeRoIHead")


def needs_plain_box_heads(model: Any, checkpoint: Checkpoint) -> bool:
    """Return whether the model has our box heads where the checkpoint has mmdet's."""
    names = [name for name in checkpoint.weights if name.startswith("roi_head.bbox_head.")]
    if not names or any(".edges." in name for name in names):
        return False
    return _has_our_heads(model) and not _has_our_heads(checkpoint.config.get("model"))


def _has_our_heads(model: Any) -> bool:
    return any(type_name(node) in _PLAIN_TYPES for node in nested_dicts(model))


def use_plain_box_heads(model: Any) -> None:
    for node in nested_dicts(model):
        if type_name(node) in _PLAIN_TYPES:
            node["type"] = _PLAIN_TYPES[type_name(node)]


def needs_adamw(cfg: Config, resumed: Checkpoint) -> bool:
    """Return whether the config has Muon where the run that goes on has the state of AdamW."""
    return (_optimizer_of(cfg), _optimizer_of(resumed.config)) == ("MuonAdamW", "AdamW")


def _optimizer_of(config: Any) -> str:
    return type_name((config.get("optim_wrapper") or {}).get("optimizer") or {})
