"""Scale a config's recipe to another length of run."""

from math import ceil, sqrt
from typing import Any

from mmengine.config import Config

from swin_det.config_dicts import nested_dicts, warm_ups_of
from swin_det.errors import InputError

_EPOCHS = ("switch_epoch", "begin_epoch", "val_begin", "save_begin")
_POINTS = {"begin", "end", "T_max", "step_size", "total_steps"}  # of a scheduler
_POINT_LISTS = {"milestones", "periods"}
_USUAL_IMAGES, _MIN_EPOCHS, VALIDATIONS = 64, 6, 4  # for `auto_epochs`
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
            scheduler["end"] = max(scheduler["end"], scheduler.get("begin", 0) + 1)
    for scheduler in warm_ups_of(cfg):
        scheduler["end"] = max(scheduler["end"], _MIN_WARM_UP_STEPS)
    for settings in (cfg.train_cfg, *_hooks(cfg)):
        _stretch_epochs(settings, epochs, before)


def epochs_for(images: int, usual: int) -> int:
    """Return a length whose steps grow with the root of the number of images. `usual` is a
    config's `auto_epochs`, the length for 64 images."""
    return max(round(usual * sqrt(_USUAL_IMAGES / max(images, _USUAL_IMAGES / 4))), _MIN_EPOCHS)


def epochs_named_in(cfg: Config) -> list[dict[str, Any]]:
    """Return the epochs at which each scheduler that counts in epochs begins, ends or acts."""
    return [
        {key: scheduler[key] for key in scheduler.keys() & (_POINTS | _POINT_LISTS)}
        for scheduler in nested_dicts(cfg.get("param_scheduler"))
        if scheduler.get("by_epoch", True)
    ]


def set_val_interval(cfg: Config, epochs: int) -> None:
    """Validate and save this often, wherever the config still has the interval of `auto_epochs`."""
    hook = (cfg.get("default_hooks") or {}).get("checkpoint") or {}
    for settings, key in ((cfg.train_cfg, "val_interval"), (hook, "interval")):
        if settings.get(key) == cfg.get("auto_epochs", 0) // VALIDATIONS:
            settings[key] = epochs


def _hooks(cfg: Config) -> list[dict]:
    return [
        *(cfg.get("custom_hooks") or ()),
        *filter(None, (cfg.get("default_hooks") or {}).values()),
    ]


def _stretch_epochs(settings: dict, new: int, old: int) -> None:
    """Scale the epochs at which a loop or a hook changes what it does."""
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
    for key in scheduler.keys() & _POINTS:
        scheduler[key] = scheduler[key] and ceil(scheduler[key] * new / old)
    for key in scheduler.keys() & _POINT_LISTS:
        scheduler[key] = [ceil(point * new / old) for point in scheduler[key]]


def warm_up_for(total_steps: int) -> int:
    """Return the longest warm-up for a run. COCO's 500 steps are more than a whole small one."""
    return max(ceil(total_steps * _MAX_WARM_UP), _MIN_WARM_UP_STEPS)


def limit_warm_up(cfg: Config, steps: int) -> None:
    for scheduler in warm_ups_of(cfg):
        scheduler["end"] = min(scheduler["end"], steps)
