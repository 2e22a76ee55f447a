"""Train a detector."""

import json
import os
from collections.abc import Mapping
from math import ceil
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import barrier

from swin_det.data.annotations import read_annotations
from swin_det.data.layouts import find_split
from swin_det.errors import InputError, some_of
from swin_det.plugin.checkpoint_hook import LAST, METRICS
from swin_det.plugin.runner import SwinDetRunner
from swin_det.weights.reading import read_checkpoint
from swin_det.workflows.config import (
    blaming,
    build_runner,
    default_work_dir,
    load_config,
    merge_options,
)
from swin_det.workflows.config_data import check_data, set_classes, set_split
from swin_det.workflows.config_scaling import limit_warm_up, set_epochs, set_image_size


def train(
    config: str | Path,
    *,
    data: str | Path | None = None,
    epochs: int | None = None,
    image_size: tuple[int, int] | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    work_dir: str | Path | None = None,
    resume: bool | str | Path = False,
    amp: bool = False,
    auto_scale_lr: bool = False,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str = "none",
) -> dict[str, float]:
    """Train, and return the last validation's metrics. The arguments are the command's flags."""
    cfg = load_config(config)
    if not all(cfg.get(key) for key in ("train_dataloader", "train_cfg", "optim_wrapper")):
        raise InputError(f"{cfg.filename} needs train_dataloader, train_cfg and optim_wrapper.")
    _use_own_checkpoints(cfg)
    if data is not None:
        _use_data(cfg, Path(data).expanduser())
    if epochs is not None:
        set_epochs(cfg, epochs)
    if image_size is not None:
        set_image_size(cfg, image_size)
    if batch_size is not None:
        cfg.train_dataloader.batch_size = batch_size
    if seed is not None:
        cfg.merge_from_dict({"randomness.seed": seed})
    if amp:
        cfg.optim_wrapper.type = "MixedPrecisionOptimWrapper"
    if auto_scale_lr:
        if "base_batch_size" not in (cfg.get("auto_scale_lr") or {}):
            raise InputError("--auto-scale-lr needs auto_scale_lr.base_batch_size in the config.")
        cfg.auto_scale_lr.enable = True
    merge_options(cfg, cfg_options)
    cfg.work_dir = str(work_dir or default_work_dir(cfg))

    photos = sum(len(annotations.images) for annotations in check_data(cfg, "train"))
    check_data(cfg, "val")
    schedule_is_given = any(key.startswith("param_scheduler") for key in cfg_options or {})
    if (data is not None or epochs is not None) and photos and not schedule_is_given:
        _fit_warm_up(cfg, photos, launcher)
    wants_resume = bool(resume or cfg.get("resume"))
    if wants_resume:
        _choose_resume_point(cfg, resume)

    runner = build_runner(cfg, launcher)
    with blaming(f"Cannot build the data loaders of {cfg.filename}"):
        runner.train_loop, runner.val_loop  # noqa: B018 (reading them builds them)
    if cfg.get("resume"):
        _check_resumable(runner, cfg.load_from)
    elif wants_resume:
        runner.logger.warning(f"There is no {LAST} in {cfg.work_dir} to resume; starting afresh.")
    return _run(runner)


def _run(runner: SwinDetRunner) -> dict[str, float]:
    runner.train()
    if runner.val_loop is None:
        return {}
    # A run that was stopped during its last validation resumes with no epoch left.
    if not any(key.startswith("val/") for key in runner.message_hub.log_scalars):
        runner.val()
    barrier()
    metrics = Path(runner.work_dir, METRICS)
    return json.loads(metrics.read_bytes()) if metrics.exists() else {}


def _use_own_checkpoints(cfg: Config) -> None:
    hooks = cfg.setdefault("default_hooks", {})
    before = hooks.get("checkpoint") or {}
    if before.get("type", "CheckpointHook") == "CheckpointHook":
        kept = {key: before[key] for key in ("interval", "by_epoch") if key in before}
        cfg.default_hooks["checkpoint"] = dict(type="LastAndBestHook", **kept)


def _use_data(cfg: Config, folder: Path) -> None:
    training, validation = find_split(folder, "train"), find_split(folder, "val")
    set_split(cfg, "train", training)
    set_split(cfg, "val", validation)
    set_split(cfg, "test", validation)
    set_classes(cfg, read_annotations(training.annotations).classes)


def _fit_warm_up(cfg: Config, photos: int, launcher: str) -> None:
    variable = {"pytorch": "WORLD_SIZE", "slurm": "SLURM_NTASKS", "mpi": "OMPI_COMM_WORLD_SIZE"}
    processes = int(os.environ.get(variable.get(launcher, ""), 1))
    with blaming(f"Cannot work out the length of the run from {cfg.filename}"):
        steps_per_epoch = ceil(photos / (cfg.train_dataloader.get("batch_size", 1) * processes))
        steps = cfg.train_cfg.get("max_iters") or steps_per_epoch * cfg.train_cfg.max_epochs
        limit_warm_up(cfg, steps)


def _choose_resume_point(cfg: Config, resume: bool | str | Path) -> None:
    last = Path(cfg.work_dir, LAST)
    if not isinstance(resume, bool):
        cfg.resume, cfg.load_from = True, str(resume)
    elif not resume and cfg.get("load_from"):
        pass  # the config itself says resume=True and names the file, as in mmengine
    elif last.exists():
        cfg.resume, cfg.load_from = True, str(last)
    else:
        cfg.resume = False


def _check_resumable(runner: SwinDetRunner, path: str) -> None:
    checkpoint = read_checkpoint(path)
    remedy = f"To start a new run from its weights, use --cfg-options load_from={path}"
    if "optimizer" not in checkpoint or "cfg_dict" not in checkpoint.get("meta", {}):
        raise InputError(f"{path} has no training state; only a {LAST} can be resumed. {remedy}")
    meta = checkpoint["meta"]
    classes = list(meta["dataset_meta"]["classes"])
    if classes != list(runner.train_dataloader.dataset.metainfo["classes"]):
        raise InputError(
            f"{path} was trained on other classes ({some_of(map(repr, classes))}). {remedy}"
        )
    # The saved schedule would silently overrule a new one.
    epochs = meta["cfg_dict"]["train_cfg"].get("max_epochs")
    if epochs != runner.cfg.train_cfg.get("max_epochs"):
        raise InputError(f"{path} is from a run of {epochs} epochs; resume with those. {remedy}")
