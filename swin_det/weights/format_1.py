"""Read a run's choices from a checkpoint of format 1, which kept them as keys of its config.

A config may have variables of the same names, as `image_size` is in 21 of mmdet's. So a key counts
as a choice only where the rest of the config shows that it took effect.
"""

from contextlib import suppress
from typing import Any

from swin_det.choices import HoldOut, RunRecord
from swin_det.config_dicts import datasets_of, nested_dicts, warm_ups_of
from swin_det.data.labels.identity import Identity


def record_in(config: dict[str, Any]) -> RunRecord:
    """Return the choices in `meta["cfg_dict"]`. Which of them the user set was not recorded."""
    dataset = next(iter(datasets_of(config, "train")), {})
    model = config.get("model") or {}
    test_cfg = model.get("test_cfg") or {}
    proposals = (test_cfg.get("rpn") or {}).get("max_per_img")
    metrics = nested_dicts(config.get("val_evaluator"))
    scored = next(filter(None, (metric.get("max_detections") for metric in metrics)), None)
    hold_out = None
    if fingerprint := config.get("held_out_of"):
        hold_out = HoldOut(fingerprint, bool(config.get("covers_classes")))
    has_masks = any(node.get("mask_head") for node in nested_dicts(model))
    return RunRecord(
        category_ids=_category_ids(config),
        hold_out=hold_out,
        trained_on=Identity(*config["trained_on"]) if config.get("trained_on") else None,
        image_size=_image_size(config),
        tile=dataset.get("tile"),
        value_range=config.get("value_range") or dataset.get("value_range"),
        boxes_only=bool(config.get("boxes_only")) and not has_masks,
        max_detections=_max_detections(config, test_cfg, scored),
        proposals=proposals if config.get("proposals") == proposals else None,
        started_from=config.get("started_from"),
        epochs=(config.get("train_cfg") or {}).get("max_epochs"),
        warm_up_steps=max((each["end"] for each in warm_ups_of(config)), default=None),
        total_batch_size=config.get("total_batch_size"),
    )


def _image_size(config: dict[str, Any]) -> tuple[int, int] | None:
    """`--image-size` made its value the scale at which images are tested."""
    size = config.get("image_size")
    if not isinstance(size, list | tuple):
        return None
    for step in nested_dicts([config.get("val_dataloader"), config.get("test_dataloader")]):
        if step.get("scale") in (tuple(size), tuple(size[::-1]), list(size)):
            return max(size), min(size)
    return None


def _max_detections(config: dict[str, Any], test_cfg: Any, scored: int | None) -> int | None:
    """`--max-detections` set the model's limit, and that of any metric of ours."""
    limits = [
        node.get("max_per_img") or node.get("max_per_image") for node in nested_dicts(test_cfg)
    ]
    count = config.get("max_detections")
    return count if count in (*limits, scored) else None


def _category_ids(config: dict[str, Any]) -> tuple[Any, ...]:
    """Ours are [name, id] pairs."""
    with suppress(TypeError, ValueError):
        return tuple(dict(config.get("category_ids") or ()).items())
    return ()
