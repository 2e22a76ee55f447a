"""Train a detector."""

import json
import os
from collections.abc import Mapping
from math import ceil
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import barrier

from swin_det.data.annotations import inspect_annotations, reading_once
from swin_det.data.holdout import fingerprint
from swin_det.data.layouts import DataSource, Split
from swin_det.errors import InputError, import_extra
from swin_det.plugin.checkpoint_hook import LAST, METRICS
from swin_det.plugin.runner import SwinDetRunner
from swin_det.scoring.coco import Metrics
from swin_det.weights.reading import class_names, read_checkpoint
from swin_det.workflows import config_data
from swin_det.workflows.config import (
    Notes,
    blaming,
    build_runner,
    default_work_dir,
    load_config,
    merge_options,
)
from swin_det.workflows.config_scaling import (
    limit_warm_up,
    set_accumulation,
    set_epochs,
    set_image_size,
)
from swin_det.workflows.report import evaluation_of, write_report
from swin_det.workflows.resuming import check_resumable, choose_resume_point, take_up_seed


def train(
    config: str | Path,
    *,
    data: str | Path | None = None,
    train_file: str | Path | None = None,
    val_file: str | Path | None = None,
    images: str | Path | None = None,
    val_images: str | Path | None = None,
    epochs: int | None = None,
    image_size: tuple[int, int] | None = None,
    batch_size: int | None = None,
    accumulate: int | None = None,
    seed: int | None = None,
    work_dir: str | Path | None = None,
    resume: bool | str | Path = False,
    amp: bool = False,
    auto_scale_lr: bool = False,
    tensorboard: bool = False,
    scorer: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str = "none",
) -> Metrics:
    """Train, and return the last validation's metrics. The arguments are the command's flags."""
    cfg = load_config(config)
    if not all(cfg.get(key) for key in ("train_dataloader", "train_cfg", "optim_wrapper")):
        raise InputError(f"{cfg.filename} needs train_dataloader, train_cfg and optim_wrapper.")
    _use_own_checkpoints(cfg)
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
    if accumulate is not None:
        set_accumulation(cfg, accumulate)
    if tensorboard:
        _add_tensorboard(cfg)

    source, notes = DataSource(data, train_file, val_file, images, val_images), Notes()
    with reading_once():
        if source:
            _use_data(cfg, *source.for_training())
        merge_options(cfg, cfg_options)
        if work_dir is None and source:
            config_data.keep_out_of(source, default_work_dir(cfg))
        cfg.work_dir = str(work_dir or default_work_dir(cfg))
        photos = _fit_to_data(cfg, notes)
        config_data.set_scorer(cfg, scorer)
        schedule_is_given = any(key.startswith("param_scheduler") for key in cfg_options or {})
        if (source or epochs is not None) and photos and not schedule_is_given:
            _fit_warm_up(cfg, photos, launcher)
        if resume or cfg.get("resume"):
            choose_resume_point(cfg, resume, notes)
        start = read_checkpoint(cfg.load_from) if cfg.get("load_from") else None
        if start is not None:
            _follow_class_order(cfg, class_names(start))
            if cfg.get("resume"):
                take_up_seed(cfg, start, notes)

        runner = build_runner(cfg, launcher, notes, start)
        with blaming(f"Cannot build the data loaders of {cfg.filename}"):
            runner.train_loop, runner.val_loop  # noqa: B018 (reading them builds them)
    if cfg.get("resume") and start is not None:
        check_resumable(runner, start)
    del start
    return _run(runner, notes)


def _run(runner: SwinDetRunner, notes: Notes) -> Metrics:
    runner.train()
    metrics: Metrics = {}
    evaluation = None
    if runner.val_loop is not None:
        barrier()
        file, evaluation = Path(runner.work_dir, METRICS), evaluation_of(runner.val_evaluator)
        metrics = json.loads(file.read_bytes()) if file.exists() else {}
    last = f"The scores are those of {LAST}, after {runner.iter} steps with seed {runner.seed}."
    write_report(runner, evaluation, metrics, [*notes.texts(), last])
    return metrics


def _use_own_checkpoints(cfg: Config) -> None:
    hooks = cfg.setdefault("default_hooks", {})
    before = hooks.get("checkpoint") or {}
    if before.get("type", "CheckpointHook") == "CheckpointHook":
        kept = {key: before[key] for key in ("interval", "by_epoch") if key in before}
        cfg.default_hooks["checkpoint"] = dict(type="LastAndBestHook", **kept)


def _add_tensorboard(cfg: Config) -> None:
    import_extra("tensorboard", "tensorboard")
    backends = list((cfg.get("visualizer") or {}).get("vis_backends") or [])
    if not any(backend["type"] == "TensorboardVisBackend" for backend in backends):
        cfg.merge_from_dict(
            {"visualizer.vis_backends": [*backends, dict(type="TensorboardVisBackend")]}
        )


def _use_data(cfg: Config, training: Split, validation: Split) -> None:
    config_data.check_splits([training, validation])
    config_data.set_split(cfg, "train", training)
    config_data.set_split(cfg, "val", validation)
    config_data.set_split(cfg, "test", validation)
    labels = inspect_annotations(training.annotations, training.photos)
    if not labels.instances:
        raise InputError(
            f"{labels.path} has no annotations to train on. Export it with its labels."
        )
    config_data.set_classes(cfg, labels.classes)
    if training.part is not None:
        cfg.held_out_of = fingerprint(labels)  # for `test`, through the checkpoint


def _fit_to_data(cfg: Config, notes: Notes) -> int:
    """Check the data, and return the number of training photos."""
    training, validation = config_data.splits_of(cfg, "train"), config_data.splits_of(cfg, "val")
    notes.add_problems(config_data.check_splits(training + validation))
    for role, splits in (("Training", training), ("Validation", validation)):
        for split in splits:
            notes.info(config_data.describe_split(role, split))
    labels = [config_data.labels_of(split) for split in training]
    if labels and config_data.wants_masks(cfg) and not any(each.has_masks for each in labels):
        config_data.drop_masks(cfg)
        notes.warn("The training data has no masks, so this run trains and scores boxes alone.")
    if labels:  # for `predict`, through the checkpoint
        cfg.category_ids = [[name, key] for key, name in labels[0].categories.items()]
    config_data.fit_to_mask_forms(cfg, labels)
    return sum(len(each.images) for each in labels)


def _follow_class_order(cfg: Config, saved: tuple[str, ...] | None) -> None:
    """A checkpoint's classes keep their places, in whatever order the data lists them."""
    datasets = config_data.datasets_of(cfg, "train")
    classes = tuple((datasets[0].get("metainfo") or {}).get("classes", ())) if datasets else ()
    if saved and saved != classes and sorted(saved) == sorted(classes):
        config_data.set_classes(cfg, saved)


def _fit_warm_up(cfg: Config, photos: int, launcher: str) -> None:
    variable = {"pytorch": "WORLD_SIZE", "slurm": "SLURM_NTASKS", "mpi": "OMPI_COMM_WORLD_SIZE"}
    processes = int(os.environ.get(variable.get(launcher, ""), 1))
    with blaming(f"Cannot work out the length of the run from {cfg.filename}"):
        steps_per_epoch = ceil(photos / (cfg.train_dataloader.get("batch_size", 1) * processes))
        steps = cfg.train_cfg.get("max_iters") or steps_per_epoch * cfg.train_cfg.max_epochs
        limit_warm_up(cfg, steps)
