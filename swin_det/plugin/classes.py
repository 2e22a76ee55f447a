"""Where a detector depends on its classes."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch

from mmdet.registry import MODELS

COCO_CLASSES = 80
_OBJECT_PRIOR = 0.05


def nested_dicts(node: Any) -> Iterator[dict[str, Any]]:
    """Every dict in a part of a config, outermost first."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from nested_dicts(child)


def set_class_count(model: dict[str, Any], count: int) -> None:
    """In every head that predicts objects. Heads that label stuff have classes of their own."""
    semantic = [node.get("semantic_head") for node in nested_dicts(model)]
    for node in nested_dicts(model):
        if node.get("num_stuff_classes") or any(node is head for head in semantic):
            continue
        for key in node.keys() & {"num_classes", "num_things_classes"}:
            # MaskFormer lists a weight for each class, and a last one for "no object".
            weights = (node.get("loss_cls") or {}).get("class_weight")
            if isinstance(weights, list) and len(weights) == node[key] + 1 != count + 1:
                node["loss_cls"]["class_weight"] = [1.0] * count + weights[-1:]
            node[key] = count
        if node.get("type") == "FCNMaskHead":
            node["type"] = "FewClassMaskHead"
        if node.get("type") == "RPNHead" and count < COCO_CLASSES:
            # Spares a short run the steps in which the RPN learns that most anchors are empty.
            prior = dict(type="Normal", name="rpn_cls", std=0.01, bias_prob=_OBJECT_PRIOR)
            node.setdefault(
                "init_cfg", dict(type="Normal", layer="Conv2d", std=0.01, override=prior)
            )


def class_weight_names(model: dict[str, Any]) -> set[str]:
    """The weights whose shape follows the number of classes, whatever a head calls them."""
    shapes = []
    for count in (2, 3):
        cfg = deepcopy(model)
        set_class_count(cfg, count)
        with torch.random.fork_rng(devices=[]):
            shapes.append({k: v.shape for k, v in MODELS.build(cfg).state_dict().items()})
    return {name for name, shape in shapes[0].items() if shapes[1].get(name) != shape}
