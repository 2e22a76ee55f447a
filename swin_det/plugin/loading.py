"""Put a checkpoint's weights into a model, so that random weights never pass for loaded ones."""

from typing import Any

from mmengine.model import is_model_wrapper
from torch import nn

from swin_det.errors import InputError
from swin_det.plugin.backbone import SwinBackbone
from swin_det.weights.checkpoint import Checkpoint
from swin_det.weights.fitting import describe_mismatch
from swin_det.weights.layouts import Weights


def load_every_weight(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load a whole model. Scoring, predicting and resuming can leave no weight out."""
    weights = dict(checkpoint.weights)
    for prefix, backbone in backbones_of(model).items():
        backbone.convert_in_place(weights, prefix)
    require_match(model.state_dict(), weights, checkpoint.source)
    load_weights(model, weights)


def load_weights(model: nn.Module, weights: Weights) -> None:
    """Load those of `weights` that the model has, and leave its others as they are."""
    # A model's own dict carries version marks. Without them, some heads rename their weights.
    state = model.state_dict()
    state.update({name: value for name, value in weights.items() if name in state})
    model.load_state_dict(state)


def require_match(wanted: Weights, given: Weights, source: str) -> None:
    if mismatch := describe_mismatch(wanted, given):
        raise InputError(
            f"{source} does not fit the model; {mismatch}. Use the config that the checkpoint "
            "was trained with."
        )


def backbones_of(model: nn.Module) -> dict[str, SwinBackbone]:
    """Return our backbones in a model, by the prefix of their weights."""
    return {f"{name}.": m for name, m in model.named_modules() if isinstance(m, SwinBackbone)}


def unwrapped(model: nn.Module) -> Any:
    return model.module if is_model_wrapper(model) else model
