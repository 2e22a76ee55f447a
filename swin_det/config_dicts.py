"""Configs as nested dicts and lists, which is also how a checkpoint holds one. No mmengine."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


def nested_dicts(node: Any) -> Iterator[dict[str, Any]]:
    """Yield every dict in a part of a config, outermost first."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from nested_dicts(child)


def type_name(node: Mapping[str, Any]) -> str:
    """Return the name of the class that a dict stands for."""
    kind = node.get("type")
    name = kind.__name__ if isinstance(kind, type) else str(kind)
    return name.removeprefix("mmdet.").removeprefix("mmengine.")


def datasets_of(config: Any, phase: str) -> list[dict[str, Any]]:
    """Return the data sets of a phase that read files, inside any wrappers."""
    return [node for node in nested_dicts(config.get(f"{phase}_dataloader")) if "ann_file" in node]


def own_modules(config: Any) -> list[str]:
    """Return the modules of the user's that a config imports."""
    names = (config.get("custom_imports") or {}).get("imports") or []
    names = [names] if isinstance(names, str) else names
    return [name for name in names if str(name).partition(".")[0] != "swin_det"]


def warm_ups_of(config: Any) -> Iterator[dict[str, Any]]:
    """Yield the schedulers that raise the learning rate over a run's first steps."""
    for scheduler in nested_dicts(config.get("param_scheduler")):
        by_step = not scheduler.get("by_epoch", True)
        rises = scheduler.get("start_factor", 1 / 3) < scheduler.get("end_factor", 1)
        starts_run = scheduler.get("begin", 0) == 0 and "end" in scheduler
        if type_name(scheduler) == "LinearLR" and by_step and rises and starts_run:
            yield scheduler


@dataclass(frozen=True)
class Overrides:
    """`--cfg-options`: values by dotted path. A dict is merged, unless it has `_delete_`."""

    values: Mapping[str, Any] = field(default_factory=dict)

    def sets(self, *paths: str) -> bool:
        """Return whether they decide the value at any of these paths, however they are spelt."""
        decided = [f"{path}." for path in _decided_paths(self.values)]
        return any(f"{path}.".startswith(start) for path in paths for start in decided)


def _decided_paths(values: Mapping[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, Mapping) and not value.get("_delete_"):
            yield from (f"{key}.{path}" for path in _decided_paths(value))
        else:
            yield key
