"""Data workers to suit the cores at hand."""

import os

from mmengine.config import Config
from mmengine.device import get_device

from swin_det.config.data import PHASES

_MOST_FOR_CPU, _MOST_FOR_GPU = 2, 8  # a CPU's steps are slow, and need the cores themselves


def fit_workers(cfg: Config) -> None:
    """A loader follows the cores unless its `num_workers` was changed from `auto_workers`."""
    is_linux = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if is_linux else os.cpu_count() or 1
    share = cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    workers = min(share // 2, _MOST_FOR_CPU if get_device() == "cpu" else _MOST_FOR_GPU)
    for loader in filter(None, (cfg.get(f"{phase}_dataloader") for phase in PHASES)):
        if "auto_workers" in cfg and loader.get("num_workers") == cfg.auto_workers:
            loader["num_workers"] = workers
            loader["persistent_workers"] = bool(workers and loader.get("persistent_workers"))
