"""The limits on a model's proposals and detections, which `--max-detections` sets."""

from collections.abc import Iterable
from typing import Any

from swin_det.config_dicts import nested_dicts
from swin_det.data.labels.splits import Split
from swin_det.errors import InputError

_FINAL_LIMITS = {"max_per_img", "max_per_image"}
# How many candidates each earlier step keeps for one detection: per level, and after the RPN.
_BEFORE_NMS, PROPOSALS_PER_OBJECT = 10, 5


def max_detections_of(model: Any) -> int | None:
    """Return the most detections that the model of this config gives for one image."""
    limits = [node[key] for node, key in _final_limits(model.get("test_cfg")) if node[key] > 0]
    if queries := query_count(model):
        limits.append(queries)
    return min(limits, default=None)


def query_count(model: Any) -> int | None:
    """Return the number of a DETR-like model's learnt queries. It finds one object for each."""
    counts = (node.get("num_queries") or node.get("num_proposals") for node in nested_dicts(model))
    return next(filter(None, counts), None)


def proposal_count(model: Any) -> int | None:
    """Return the most proposals that the RPN passes on in testing, if there is one."""
    return _rpn_of(model.get("test_cfg")).get("max_per_img")


def set_max_detections(test_cfg: Any, count: int, queries: int | None) -> None:
    """Set the last limit to `count`. If that raises it, raise the earlier ones in proportion."""
    if not isinstance(count, int) or count < 1:
        raise InputError(f"--max-detections is a whole number above 0, not {count!r}.")
    final = _final_limits(test_cfg)
    is_raised = any(0 < node[key] < count for node, key in final)
    for node, key in final:
        is_query_inst = queries and "mask_thr_binary" in node  # which needs a box for each query
        node[key] = queries if is_query_inst else min(count, queries or count)
    if is_raised:
        for node in nested_dicts(test_cfg):
            _raise_limit(node, "nms_pre", _BEFORE_NMS * count)
            _raise_limit(node, "max_num", PROPOSALS_PER_OBJECT * count)
        raise_proposals(test_cfg, PROPOSALS_PER_OBJECT * count)


def fit_to_queries(model: Any) -> None:
    """Lower a DETR-like model's limit to its queries, as its head cannot keep more than it has."""
    if count := max_detections_of(model):
        set_max_detections(model.get("test_cfg"), count, query_count(model))


def set_proposals(test_cfg: Any, count: int) -> None:
    if not isinstance(count, int) or count < 1:
        raise InputError(f"--proposals is a whole number above 0, not {count!r}.")
    if "max_per_img" not in (rpn := _rpn_of(test_cfg)):
        raise InputError("--proposals limits the boxes of an RPN, and this model has none.")
    rpn["max_per_img"] = count
    _raise_limit(rpn, "nms_pre", count)


def raise_proposals(test_cfg: Any, count: int) -> None:
    _raise_limit(_rpn_of(test_cfg), "max_per_img", count)


def _raise_limit(node: dict[str, Any], key: str, count: int) -> None:
    if 0 < node.get(key, 0) < count:  # one that is absent, or not above 0, is no limit
        node[key] = count


def most_objects_in(splits: Iterable[Split], tile: int | None = None) -> int:
    """Return the largest number of objects in one image, or in and around one tile."""
    if tile is None:
        return max((split.annotations.most_objects for split in splits), default=0)
    crops = (crop for split in splits for crop in split.annotations.training_crops(tile))
    return max((len(crop.objects) for crop in crops), default=0)


def describe_limit(model: Any, most_objects: int) -> str | None:
    """Return a warning if an image has more objects than the model can give."""
    limit = max_detections_of(model)
    if limit is None or most_objects <= limit:
        return None
    remedy = f"Raise it with --max-detections {most_objects}."
    if limit == query_count(model):
        remedy = "That is its number of queries, which --max-detections cannot raise."
    return f"An image has {most_objects} objects, and the model finds at most {limit}. {remedy}"


def final_settings(test_cfg: Any) -> Iterable[dict[str, Any]]:
    """Return the settings of a model's last stage, and so not the RPN's."""
    return nested_dicts((test_cfg or {}).get("rcnn") or test_cfg)


def _final_limits(test_cfg: Any) -> list[tuple[dict[str, Any], str]]:
    return [(node, key) for node in final_settings(test_cfg) for key in node.keys() & _FINAL_LIMITS]


def _rpn_of(test_cfg: Any) -> dict[str, Any]:
    return (test_cfg or {}).get("rpn") or {}
