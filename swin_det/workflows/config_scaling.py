"""Fit a config's recipe to another length of run or size of image."""

from math import ceil

from mmengine.config import Config

from swin_det.errors import InputError
from swin_det.ops.windows import shortfall
from swin_det.plugin.classes import nested_dicts

_COARSEST_STRIDE = 32
_MOST_WARM_UP = 0.1  # of a run's steps
_FEWEST_WARM_UP_STEPS = 2  # mmengine's linear ramp never leaves its start in one


def set_epochs(cfg: Config, epochs: int) -> None:
    """Stretch or shrink the whole schedule, rounding up so that short runs keep the full rate."""
    before = cfg.train_cfg.get("max_epochs")
    if not before:
        raise InputError(
            "--epochs needs a config that counts epochs. Use --cfg-options train_cfg.max_iters=N."
        )
    cfg.train_cfg.max_epochs = epochs

    for scheduler in nested_dicts(cfg.get("param_scheduler")):
        _stretch(scheduler, epochs, before)
        if "end" in scheduler:
            shortest = _FEWEST_WARM_UP_STEPS if _is_warm_up(scheduler) else 1
            scheduler["end"] = max(scheduler["end"], scheduler.get("begin", 0) + shortest)


def set_accumulation(cfg: Config, batches: int) -> None:
    """Update once in so many batches. mmengine counts batches where a recipe means updates."""
    before = cfg.optim_wrapper.get("accumulative_counts", 1)
    cfg.optim_wrapper.accumulative_counts = batches
    for scheduler in nested_dicts(cfg.get("param_scheduler")):
        if not scheduler.get("by_epoch", True):
            _stretch(scheduler, batches, before)
    if "max_iters" in cfg.train_cfg:
        for key in cfg.train_cfg.keys() & {"max_iters", "val_interval"}:
            cfg.train_cfg[key] = ceil(cfg.train_cfg[key] * batches / before)
    if "base_batch_size" in (cfg.get("auto_scale_lr") or {}):
        cfg.auto_scale_lr.base_batch_size *= before / batches


def _stretch(scheduler: dict, new: int, old: int) -> None:
    for key in scheduler.keys() & {"begin", "end", "T_max", "step_size"}:
        scheduler[key] = ceil(scheduler[key] * new / old)
    if "milestones" in scheduler:
        scheduler["milestones"] = [ceil(point * new / old) for point in scheduler["milestones"]]


def limit_warm_up(cfg: Config, total_steps: int) -> None:
    """COCO's 500 steps are more than a whole run on a small set."""
    longest = max(ceil(total_steps * _MOST_WARM_UP), _FEWEST_WARM_UP_STEPS)
    for scheduler in filter(_is_warm_up, nested_dicts(cfg.get("param_scheduler"))):
        scheduler["end"] = min(scheduler["end"], longest)


def _is_warm_up(scheduler: dict) -> bool:
    by_step = not scheduler.get("by_epoch", True)
    rises = scheduler.get("start_factor", 1 / 3) < scheduler.get("end_factor", 1)
    starts_run = scheduler.get("begin", 0) == 0 and "end" in scheduler
    return scheduler.get("type") == "LinearLR" and by_step and rises and starts_run


def set_image_size(cfg: Config, size: tuple[int, int]) -> None:
    """Test within `size`, and scale every training size and crop by the same two factors."""
    long_side, short_side = max(size), min(size)
    steps = nested_dicts(cfg.get("test_dataloader") or cfg.get("val_dataloader"))
    before = next((step["scale"] for step in steps if _is_size(step.get("scale"))), None)
    if before is None:
        raise InputError("--image-size needs a config whose test pipeline resizes to a scale.")

    def scaled(sides: tuple[int, int], ranged: bool = False) -> tuple[int, ...]:
        # A crop's two numbers are the range of either side, not a long and a short one.
        factors = {max(sides): long_side / max(before), min(sides): short_side / min(before)}
        return tuple(
            max(round(side * factors[min(sides) if ranged else side]), 1) for side in sides
        )

    loaders = [cfg.get(f"{phase}_dataloader") for phase in ("train", "val", "test")]
    steps = nested_dicts([*loaders, cfg.model.get("data_preprocessor")])
    for step in {id(step): step for step in steps}.values():
        for key in step.keys() & {"scale", "scales", "img_scale", "size", "crop_size"}:
            value = step[key]
            if _is_size(value):
                step[key] = scaled(value, step.get("crop_type") == "absolute_range")
            elif isinstance(value, list | tuple) and all(map(_is_size, value)):
                step[key] = [scaled(sides) for sides in value]
        if step.get("type") == "BatchFixedSizePad":  # masks line up only on whole strides
            step["size"] = tuple(side + shortfall(side, _COARSEST_STRIDE) for side in step["size"])
    cfg.image_size = (long_side, short_side)  # for `test`, through the checkpoint


def _is_size(value: object) -> bool:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and all(isinstance(side, int) for side in value)  # type: ignore[attr-defined]
