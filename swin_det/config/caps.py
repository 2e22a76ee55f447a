"""`--max-detections`: the caps between a model's proposals and its score."""

from collections.abc import Iterable
from math import ceil
from typing import Any

from mmengine.config import Config

from swin_det.config.loading import nested_dicts
from swin_det.constants import COCO_MAX_DETECTIONS
from swin_det.data.splits import Split
from swin_det.data.tiles import crops_of
from swin_det.errors import InputError

_FINAL_CAPS = {"max_per_img", "max_per_image"}
# How many candidates each earlier step keeps for one detection: per level, and after the RPN.
_BEFORE_NMS, _PROPOSALS = 10, 5


def cap_of(model: Any) -> int | None:
    """The most detections that the model of this config gives for one image."""
    final = final_nodes(model.get("test_cfg"))
    caps = [node[key] for node in final for key in node.keys() & _FINAL_CAPS if node[key] > 0]
    return min([*caps, *filter(None, [query_count(model)])], default=None)


def query_count(model: Any) -> int | None:
    """A DETR-like model finds one object for each of its learnt queries, whatever the flag."""
    counts = (node.get("num_queries") or node.get("num_proposals") for node in nested_dicts(model))
    return next(filter(None, counts), None)


def lift_caps(test_cfg: Any, count: int, queries: int | None) -> None:
    """Set the last cap to `count`. If that raises it, raise the earlier ones in proportion."""
    if not isinstance(count, int) or count < 1:
        raise InputError(f"--max-detections is a whole number above 0, not {count!r}.")
    final = [(node, key) for node in final_nodes(test_cfg) for key in node.keys() & _FINAL_CAPS]
    is_raised = any(0 < node[key] < count for node, key in final)
    for node, key in final:
        is_query_inst = queries and "mask_thr_binary" in node  # which needs a box for each query
        node[key] = queries if is_query_inst else min(count, queries or count)
    proposals = [test_cfg["rpn"]] if (test_cfg or {}).get("rpn") else []
    for nodes, key, factor in (
        (nested_dicts(test_cfg), "nms_pre", _BEFORE_NMS),
        (nested_dicts(test_cfg), "max_num", _PROPOSALS),
        (proposals, "max_per_img", _PROPOSALS),
    ):
        for node in nodes if is_raised else ():
            _raise_cap(node, key, factor * count)


def _raise_cap(node: dict[str, Any], key: str, count: int) -> bool:
    """Whether it was lower. A cap that is absent, or not above 0, is no limit."""
    if is_lower := 0 < node.get(key, 0) < count:
        node[key] = count
    return is_lower


def set_max_detections(cfg: Config, count: int) -> None:
    lift_caps(cfg.model.get("test_cfg"), count, query_count(cfg.model))
    cfg.max_detections = count  # see RunChoices


def fit_caps(cfg: Config, most_objects: int) -> int | None:
    """Raise the caps if an image has more objects than they allow, and return the new one."""
    cap = cap_of(cfg.model) or 0
    if most_objects <= min(cap or COCO_MAX_DETECTIONS, COCO_MAX_DETECTIONS):
        return None
    set_max_detections(cfg, count := max(cap_for(most_objects), cap))
    return count


def raise_proposals(cfg: Config, count: int) -> bool:
    """Whether the RPN kept fewer in testing."""
    rpn = (cfg.model.get("test_cfg") or {}).get("rpn") or {}
    if is_raised := _raise_cap(rpn, "max_per_img", count):
        cfg.proposals = count  # see RunChoices
    return is_raised


def fit_proposals(cfg: Config, most_objects: int) -> bool:
    """For a config that keeps few proposals, to be fast on images with few objects."""
    return bool(cfg.get("auto_proposals")) and raise_proposals(cfg, _PROPOSALS * most_objects)


def cap_for(most_objects: int) -> int:
    """With room for false positives, and for images that are more crowded still."""
    return max(ceil(1.5 * most_objects / 100) * 100, COCO_MAX_DETECTIONS)


def most_objects_in(splits: Iterable[Split], tile: int | None = None) -> int:
    """In one image, or in and around one tile."""
    if tile is None:
        return max((split.annotations.most_objects for split in splits), default=0)
    crops = (crop for split in splits for crop in crops_of(split.annotations, tile))
    return max((len(crop.objects) for crop in crops), default=0)


def describe_cap(model: Any, most_objects: int) -> str | None:
    """A warning, if an image has more objects than the model can give."""
    if (cap := cap_of(model)) is None or most_objects <= cap:
        return None
    remedy = f"Raise it with --max-detections {most_objects}."
    if cap == query_count(model):
        remedy = "That is its number of queries, which --max-detections cannot raise."
    return f"An image has {most_objects} objects, and the model finds at most {cap}. {remedy}"


def final_nodes(test_cfg: Any) -> Iterable[dict[str, Any]]:
    return nested_dicts((test_cfg or {}).get("rcnn") or test_cfg)
