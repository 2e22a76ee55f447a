"""Start a new run from a checkpoint, whose classes and heads may be others."""

import logging
from typing import Any

from mmengine.logging import print_log
from torch import nn

from swin_det.errors import printable, some_of
from swin_det.planning.building import class_layers
from swin_det.plugin.loading import backbones_of, load_weights, require_match
from swin_det.weights.checkpoint import Checkpoint
from swin_det.weights.class_rows import carry_rows, match_classes
from swin_det.weights.fitting import only_in
from swin_det.weights.layouts import find_swin, under_prefix


def start_from(
    model: nn.Module, checkpoint: Checkpoint, model_cfg: dict[str, Any], classes: tuple[str, ...]
) -> None:
    """Load the backbone, which must fit, and whatever else does. Classes match by name."""
    wanted, given, source = model.state_dict(), checkpoint.weights, checkpoint.source
    for prefix, backbone in backbones_of(model).items():
        swin = find_swin(given, source, prefix if under_prefix(given, prefix) else None)
        backbone.start_from(swin, source)
        given = {k: v for k, v in swin.others.items() if not (k.startswith(prefix) and k in wanted)}
        wanted = {name: value for name, value in wanted.items() if not name.startswith(prefix)}
    require_match(under_prefix(wanted, "backbone."), under_prefix(given, "backbone."), source)

    fitting = {k: v for k, v in given.items() if k in wanted and v.shape == wanted[k].shape}
    if checkpoint.classes not in (None, classes):
        old = checkpoint.classes or ()
        matches, counts = match_classes(old, classes), (len(old), len(classes))
        for name, rows in class_layers(model_cfg).items():
            fitting.pop(name, None)  # as many other classes would fit
            if name in given:
                carried = carry_rows(name, given[name], wanted[name], rows, counts, matches)
                if carried is not None:
                    fitting[name] = carried
        print_log(printable(_describe_classes(old, classes, matches)), "current")
    load_weights(model, fitting)
    report = f"Loaded {len(fitting)} tensors outside the backbone"
    left = {"newly initialised": only_in(wanted, fitting), "unused": only_in(given, wanted)}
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
