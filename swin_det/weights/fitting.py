"""Decide which differences between a file and a model are expected, and which are mistakes."""

import re
from collections import Counter

from swin_det.errors import InputError, some_of
from swin_det.weights.layouts import (
    BIAS_TABLE,
    CLASSIFIER_LAYERS,
    POSITIONS,
    PUBLISHED_STAGES,
    Weights,
    is_v2,
    stage_count,
)
from swin_det.weights.resizing import resize_to_fit
from swin_det.weights.variants import places_in

OUTPUT_NORM = re.compile(r"norm\d+\.")
# Entries that a model or a file may have without the other: the second name that DDQ gives some of
# its head's layers while it trains, and constants that early mmengine saved beside the config's.
_REDUNDANT = re.compile(r"decoder\.aux_reg_branches\.|data_preprocessor\.(mean|std)$")


def pretrained_weights_for(
    given: Weights, wanted: Weights, window: tuple[int, int], source: object
) -> tuple[Weights, str]:
    """Return the weights to start from, and a report. Every block they could share is needed."""
    require_same_version(wanted, given, source)
    given, resized = resize_to_fit(given, wanted, window)
    in_file, in_model = stage_count(given), stage_count(wanted)
    has_tables = any(map(_is_position_bias, wanted))

    def may_start_fresh(name: str) -> bool:
        if name in given:  # a classifier of other classes
            return name.startswith("head.") and given[name].shape != wanted[name].shape
        # Nobody publishes a fifth stage.
        is_extra_stage = in_file >= PUBLISHED_STAGES and is_past_stage(name, in_file)
        return _is_outer(name) or name == POSITIONS or is_extra_stage

    def may_go_unused(name: str) -> bool:
        is_ablated = _is_position_bias(name) and not has_tables
        return name not in wanted and (
            _is_outer(name) or is_past_stage(name, in_model) or is_ablated
        )

    fresh, unused = list(filter(may_start_fresh, wanted)), list(filter(may_go_unused, given))
    given = {name: value for name, value in given.items() if name not in (*fresh, *unused)}
    if mismatch := describe_mismatch({k: v for k, v in wanted.items() if k not in fresh}, given):
        raise InputError(
            f"{source} does not fit this Swin; {mismatch}. Give weights of the same width, depths "
            "and options, or change `arch` or those arguments to match them."
        )
    notes = {"resized": ", ".join(resized), "newly initialised": _layers(fresh)}
    notes["unused"] = _layers(unused)
    return (given, "".join(f"; {kind}: {text}" for kind, text in notes.items() if text))


def variant_weights_for(
    given: Weights, wanted: Weights, stock: Weights, window: tuple[int, int], source: object
) -> tuple[Weights, str]:
    """Like `pretrained_weights_for`, for a model that may differ from the `stock` one. The file
    must fit that, and may be of the same variant."""
    places = places_in(wanted, stock)
    stock_names = {place: name for name, place in places.items()}
    given = {stock_names.get(name, name): value for name, value in given.items()}
    changed = {name for name in places if wanted[places[name]].shape != stock[name].shape}
    own = {
        name: value for name, value in wanted.items() if name not in stock_names or name in changed
    }
    carried = {
        name: given.pop(name)
        for name in own
        if name in given and given[name].shape == own[name].shape
    }
    needed = {k: v for k, v in stock.items() if k in given or (k in places and k not in carried)}
    fitted, report = pretrained_weights_for(given, needed, window, source)
    loaded = {places[k]: v for k, v in fitted.items() if k in places and k not in changed}
    notes = {
        "new in this subclass": [name for name in own if name not in carried],
        "not in this subclass": [name for name in fitted if name not in places],
    }
    report += "".join(f"; {kind}: {_kinds(names)}" for kind, names in notes.items() if names)
    return loaded | carried, report


def _kinds(names: list[str]) -> str:
    """List names with those that differ only in their stage or block as one."""
    counts = Counter(re.sub(r"^stages\.\d+\.(blocks\.\d+\.)?", "", name) for name in names)
    return some_of((f"{name} ({n} times)" if n > 1 else name for name, n in counts.items()), 12)


def require_same_version(wanted: Weights, given: Weights, source: object) -> None:
    if mismatch := _other_version(wanted, given):
        raise InputError(f"{source} does not fit this backbone: {mismatch}.")


def _other_version(wanted: Weights, given: Weights) -> str:
    if is_v2(given) and not is_v2(wanted):
        return "it is a Swin V2, which needs SwinV2Backbone"
    if is_v2(wanted) and any(name.endswith(BIAS_TABLE) for name in given):
        return "it is a Swin V1, which needs SwinBackbone"
    return ""


def _is_position_bias(name: str) -> bool:
    return name.endswith(BIAS_TABLE) or ".cpb_mlp." in name


def describe_mismatch(wanted: Weights, given: Weights) -> str:
    """Say what is missing, left over or of another shape. Empty when the two fit exactly."""
    if other_version := _other_version(wanted, given):
        return other_version
    shapes = {k: (list(given[k].shape), list(v.shape)) for k, v in wanted.items() if k in given}
    changed = [f"{k} (file {old}, model {new})" for k, (old, new) in shapes.items() if old != new]
    kinds = {
        "not in the file": only_in(wanted, given),
        "not in the model": only_in(given, wanted),
        "of another shape": changed,
    }
    return "; ".join(f"{kind}: {some_of(names, 3)}" for kind, names in kinds.items() if names)


def only_in(weights: Weights, others: Weights) -> list[str]:
    """Return the names that `others` lacks, apart from those whose absence loses nothing."""
    return [name for name in weights if name not in others and not _REDUNDANT.match(name)]


def _is_outer(name: str) -> bool:
    """Classifiers and detectors end differently, and detectors differ in the outputs they keep."""
    return bool(OUTPUT_NORM.match(name)) or name.startswith(CLASSIFIER_LAYERS)


def is_past_stage(name: str, stages: int) -> bool:
    """Return whether a Swin of this many stages would end before the named weight."""
    match = re.match(r"stages\.(\d+)\.(downsample)?", name)
    return match is not None and int(match[1]) + bool(match[2]) >= stages


def _layers(names: list[str]) -> str:
    if all(name.endswith(BIAS_TABLE) or _is_outer(name) for name in names):
        names = [BIAS_TABLE if name.endswith(BIAS_TABLE) else name for name in names]
    # As far as the stage or its merge
    layers = (re.split(r"(?<!stages)\.(?!downsample)", name)[0] for name in names)
    return some_of(dict.fromkeys(layers), limit=8)
