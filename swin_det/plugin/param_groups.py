"""Merge an optimizer's groups whose settings are the same.

With `paramwise_cfg`, mmengine gives each weight a group of its own, and torch launches kernels for
each group.
"""

from collections.abc import Sequence
from typing import Any

from swin_det.plugin.optimizer import MuonAdamW

Members = list[list[int]]  # for each merged group, the places of the groups that make it up

_HOW_IT_RUNS = ("fused", "foreach", "capturable")


def merge_groups(optimizer: Any) -> Members:
    """Merge them in place, before any scheduler has seen them."""
    members = equal_groups(optimizer)
    optimizer.param_groups[:] = _merged(optimizer.param_groups, members)
    return members


def equal_groups(optimizer: Any) -> Members:
    """Return which of its groups may be merged. An optimizer from elsewhere keeps them apart, as it
    may treat a group as one whole."""
    is_known = type(optimizer) is MuonAdamW or type(optimizer).__module__.startswith("torch.optim.")
    found: dict[object, list[int]] = {}
    for place, group in enumerate(optimizer.param_groups):
        settings = repr(sorted((key, value) for key, value in group.items() if key != "params"))
        found.setdefault(settings if is_known else place, []).append(place)
    return list(found.values())


def fit_saved_state(checkpoint: dict[str, Any], optimizer: Any, members: Members) -> None:
    """Make a checkpoint's optimizer and schedulers fit an optimizer whose groups are merged.

    It may have been saved with a group for each weight, and by an optimizer that was not fused.
    """
    groups, count = checkpoint["optimizer"]["param_groups"], sum(map(len, members))
    if len(groups) == count:
        groups = _merged(groups, members)
        for scheduler in checkpoint.get("param_schedulers") or []:
            for key in scheduler.keys() & {"base_values", "_last_value", "min_values"}:
                # After those of the groups may come a value for mmengine's base settings.
                values = list(scheduler[key])
                scheduler[key] = [values[places[0]] for places in members] + values[count:]
    for saved, group in zip(groups, optimizer.param_groups, strict=False):
        saved.update({key: group[key] for key in _HOW_IT_RUNS if key in group})
    checkpoint["optimizer"]["param_groups"] = groups


def _merged(groups: Sequence[dict[str, Any]], members: Members) -> list[dict[str, Any]]:
    return [
        groups[places[0]] | dict(params=[w for place in places for w in groups[place]["params"]])
        for places in members
    ]
