"""Keep a checkpoint's own config from running code. A registry would import and call any dotted
name, and mmcv evaluates the name of an NMS."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from swin_det.config.loading import nested_dicts
from swin_det.errors import InputError

_RESIZING = ("Resize", "FixScaleResize", "FixShapeResize", "Pad", "RandomCenterCropPad")
# These would load other files, or build from another package's registry.
_DROPPED_KEYS = ("_scope_", "init_cfg", "pretrained")


@cache
def allowed_types() -> frozenset[str]:
    text = Path(__file__).with_name("allowed_types.txt").read_text("utf-8")
    return frozenset(re.sub("#.*", "", text).split())


def type_name(node: dict[str, Any]) -> str:
    kind = node.get("type")
    return (kind.__name__ if isinstance(kind, type) else str(kind)).removeprefix("mmdet.")


def drop_outside_references(*parts: Any) -> None:
    for node in nested_dicts(parts):
        for key in _DROPPED_KEYS:
            node.pop(key, None)


def require_allowed(model: Any, resizing: list[Any], source: str) -> None:
    typed = [node for node in nested_dicts(model) if "type" in node]
    refused = [step for step in resizing if type_name(step) not in _RESIZING]
    refused += [node for node in typed if type_name(node) not in allowed_types()]
    if refused:
        raise InputError(
            f"{source} names {refused[0].get('type')!r}, which could run code, so it is not built "
            "from a checkpoint alone. If you trust the model, give its config."
        )
