"""Put a checkpoint's weights into a model, so that random weights never pass for loaded ones."""

import logging
from typing import Any

from mmengine.logging import print_log
from torch import nn

from swin_det.config.model import class_layers
from swin_det.errors import InputError, printable, some_of
from swin_det.plugin.backbone import SwinBackbone
from swin_det.weights.checkpoint import Checkpoint
from swin_det.weights.class_rows import carry_rows, match_classes
from swin_det.weights.fitting import describe_mismatch
from swin_det.weights.layouts import Weights, find_swin, under_prefix

# While it trains, DDQ gives these layers of its head a second name.
_ALIASES = "decoder.aux_reg_branches."


def load_every_weight(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Scoring, predicting and resuming can leave none out."""
    weights = {k: v for k, v in checkpoint.weights.items() if not k.startswith(_ALIASES)}
    for prefix, backbone in backbones_of(model).items():
        backbone.convert_in_place(weights, prefix)
    _require_fit(model.state_dict(), weights, checkpoint.source)
    _load(model, weights)


def start_from(
    model: nn.Module, checkpoint: Checkpoint, model_cfg: dict[str, Any], classes: tuple[str, ...]
) -> None:
    """A new run needs the backbone, and takes whatever else fits. Classes match by name."""
    wanted, given, source = model.state_dict(), checkpoint.weights, checkpoint.source
    for prefix, backbone in backbones_of(model).items():
        swin = find_swin(given, source, prefix if under_prefix(given, prefix) else None)
        backbone.start_from(swin, source)
        wanted = {name: value for name, value in wanted.items() if not name.startswith(prefix)}
        given = swin.others
    _require_fit(under_prefix(wanted, "backbone."), under_prefix(given, "backbone."), source)

    fitting = {k: v for k, v in given.items() if k in wanted and v.shape == wanted[k].shape}
    if checkpoint.classes not in (None, classes):
        old = checkpoint.classes or ()
        matches, counts = match_classes(old, classes), (len(old), len(classes))
        for name, rows in class_layers(model_cfg).items():
            fitting.pop(name, None)  # as many other classes would fit
            if name in given:
                carried = carry_rows(name, given[name], wanted[name], rows, counts, matches)
                fitting |= {} if carried is None else {name: carried}
        print_log(printable(_describe_classes(old, classes, matches)), "current")
    _load(model, fitting)
    report = f"Loaded {len(fitting)} tensors outside the backbone"
    left = {"newly initialised": wanted.keys() - fitting, "unused": given.keys() - wanted}
    for kind, names in left.items():
        if layers := sorted({name.rpartition(".")[0] or name for name in names}):
            report += f"; {kind}: {some_of(layers)}"
    print_log(f"{report}.", "current", logging.WARNING if any(left.values()) else logging.INFO)


def _describe_classes(old: tuple[str, ...], new: tuple[str, ...], matches: dict[int, int]) -> str:
    groups = {
        "kept": [new[label] for label in matches],
        "new": [name for label, name in enumerate(new) if label not in matches],
        "dropped, as the data has none": [
            n for i, n in enumerate(old) if i not in matches.values()
        ],
    }
    listed = (f"{kind}: {some_of(map(repr, names))}" for kind, names in groups.items() if names)
    return f"Classes {'; '.join(listed)}."


def backbones_of(model: nn.Module) -> dict[str, SwinBackbone]:
    """By the prefix of their weights."""
    return {f"{name}.": m for name, m in model.named_modules() if isinstance(m, SwinBackbone)}


def _load(model: nn.Module, weights: Weights) -> None:
    # A model's own dict carries version marks. Without them, some heads rename their weights.
    state = model.state_dict()
    state.update(weights)
    model.load_state_dict(state)


def _require_fit(wanted: Weights, given: Weights, source: str) -> None:
    if mismatch := describe_mismatch(wanted, given):
        raise InputError(
            f"{source} does not fit the model; {mismatch}. Use the config that the checkpoint "
            "was trained with."
        )
