"""Fit a config's recipe to another length of run."""

from math import ceil, sqrt
from typing import Any

from mmengine.config import Config

from swin_det.config.loading import nested_dicts
from swin_det.errors import InputError

_EPOCHS = ("switch_epoch", "begin_epoch", "val_begin", "save_begin")
_USUAL_IMAGES, _MIN_EPOCHS, _VALIDATIONS = 64, 6, 4  # for `auto_epochs`
_MAX_WARM_UP = 0.1  # of a run's steps
_MIN_WARM_UP_STEPS = 2  # mmengine's linear ramp never leaves its start in one


def set_epochs(cfg: Config, epochs: int) -> None:
    """Stretch or shrink the whole schedule, rounding up so that short runs reach the full
    learning rate."""
    before = cfg.train_cfg.get("max_epochs")
    if not before:
        raise InputError("This config counts steps, not --epochs. Set its train_cfg.max_iters.")
    cfg.train_cfg.max_epochs = epochs

    for scheduler in nested_dicts(cfg.get("param_scheduler")):
        _stretch(scheduler, epochs, before)
        if "end" in scheduler:
            shortest = _MIN_WARM_UP_STEPS if _is_warm_up(scheduler) else 1
            scheduler["end"] = max(scheduler["end"], scheduler.get("begin", 0) + shortest)
    for settings in (cfg.train_cfg, *_hooks(cfg)):
        _stretch_epochs(settings, epochs, before)


def fit_length(cfg: Config, images: int, given: int | None, resumed: Any) -> str | None:
    """`auto_epochs` is the length for 64 images. Unless `max_epochs` was changed from it, the steps
    grow with the root of the number of images. `resumed` is the config of a run that goes on."""
    usual, note = cfg.get("auto_epochs"), None
    if not usual or "max_epochs" not in cfg.train_cfg:
        return None
    if given is None and images and cfg.train_cfg.max_epochs == usual:
        fitted = max(
            round(usual * sqrt(_USUAL_IMAGES / max(images, _USUAL_IMAGES / 4))), _MIN_EPOCHS
        )
        set_epochs(cfg, (resumed or {}).get("train_cfg", {}).get("max_epochs", fitted))
        note = (
            f"{images} images get {cfg.train_cfg.max_epochs} epochs; --epochs sets another length."
        )
    for settings, key in (
        (cfg.train_cfg, "val_interval"),
        (cfg.default_hooks.checkpoint, "interval"),
    ):
        if settings.get(key) == usual // _VALIDATIONS:
            settings[key] = ceil(cfg.train_cfg.max_epochs / _VALIDATIONS)
    return note


def _hooks(cfg: Config) -> list[dict]:
    return [
        *(cfg.get("custom_hooks") or ()),
        *filter(None, (cfg.get("default_hooks") or {}).values()),
    ]


def _stretch_epochs(settings: dict, new: int, old: int) -> None:
    """The epochs at which a loop or a hook changes what it does."""
    for key, value in settings.items():
        if key in _EPOCHS and (key != "save_begin" or settings.get("by_epoch", True)):
            settings[key] = ceil(value * new / old)
        elif key == "num_last_epochs":
            settings[key] = value * new // old
        elif key == "dynamic_intervals" and value:
            settings[key] = [(ceil(epoch * new / old), every) for epoch, every in value]
        elif "epoch" in key and key != "max_epochs" and type(value) in (int, list, tuple):
            raise InputError(
                f"--epochs cannot scale {key}={value!r} of {settings.get('type')}. Leave the flag "
                "out, and set train_cfg.max_epochs, the schedule and this option in the config."
            )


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
    for key in scheduler.keys() & {"begin", "end", "T_max", "step_size", "total_steps"}:
        scheduler[key] = scheduler[key] and ceil(scheduler[key] * new / old)
    for key in scheduler.keys() & {"milestones", "periods"}:
        scheduler[key] = [ceil(point * new / old) for point in scheduler[key]]


def limit_warm_up(cfg: Config, total_steps: int) -> None:
    """COCO's 500 steps are more than a whole run on a small set."""
    longest = max(ceil(total_steps * _MAX_WARM_UP), _MIN_WARM_UP_STEPS)
    for scheduler in filter(_is_warm_up, nested_dicts(cfg.get("param_scheduler"))):
        scheduler["end"] = min(scheduler["end"], longest)


def _is_warm_up(scheduler: dict) -> bool:
    by_step = not scheduler.get("by_epoch", True)
    rises = scheduler.get("start_factor", 1 / 3) < scheduler.get("end_factor", 1)
    starts_run = scheduler.get("begin", 0) == 0 and "end" in scheduler
    return scheduler.get("type") == "LinearLR" and by_step and rises and starts_run
