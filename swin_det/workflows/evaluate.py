"""Score a checkpoint."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_det.data.annotations import reading_once
from swin_det.data.holdout import fingerprint
from swin_det.data.layouts import DataSource
from swin_det.errors import InputError
from swin_det.plugin.amp import fp32_predictions
from swin_det.plugin.checkpoint_hook import without_timings, write_metrics
from swin_det.plugin.metric import is_standard_coco
from swin_det.scoring.coco import Metrics
from swin_det.weights.reading import class_names, read_checkpoint, saved_config
from swin_det.workflows import config_data
from swin_det.workflows.config import (
    Notes,
    blaming,
    build_runner,
    default_work_dir,
    load_config,
    merge_options,
)
from swin_det.workflows.config_scaling import set_image_size
from swin_det.workflows.report import draw_every_photo, evaluation_of, write_report

from mmdet.evaluation import DumpDetResults

_LEAST_SCORE_SHOWN = 0.3


def evaluate(
    config: str | Path,
    checkpoint: str | Path,
    *,
    data: str | Path | None = None,
    val_file: str | Path | None = None,
    images: str | Path | None = None,
    image_size: tuple[int, int] | None = None,
    batch_size: int | None = None,
    work_dir: str | Path | None = None,
    show_dir: str | Path | None = None,
    out: str | Path | None = None,
    amp: bool = False,
    scorer: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str = "none",
) -> Metrics:
    """Score on the validation split, and return the metrics. The arguments are the flags of
    `swin-det test`. The classes, and any `--image-size` of training, come from the checkpoint."""
    if out is not None and Path(out).suffix not in (".pkl", ".pickle"):
        raise InputError(f"--out writes a pickle, as mmdet does, so {out} must end in .pkl.")
    cfg = load_config(config)
    if not all(cfg.get(key) for key in ("test_dataloader", "test_cfg", "test_evaluator")):
        raise InputError(f"{cfg.filename} needs test_dataloader, test_cfg and test_evaluator.")
    contents = read_checkpoint(checkpoint)
    trained, classes = saved_config(contents), class_names(contents)
    source, notes = DataSource(data, val_file=val_file, images=images), Notes()
    notes.info(f"Checkpoint: {checkpoint}")
    if trained.get("boxes_only"):
        config_data.drop_masks(cfg)
        notes.warn("The checkpoint was trained without masks, so boxes alone are scored.")
    if image_size := image_size or trained.get("image_size"):
        set_image_size(cfg, image_size)
        notes.info(f"Scoring at image size {max(image_size)}x{min(image_size)}.")
    if batch_size is not None:
        cfg.test_dataloader.batch_size = batch_size
    if amp:
        cfg.test_cfg.fp16 = True  # mmengine's name for autocast, which is bf16 on a CPU

    with reading_once():
        if source:
            listed = _use_data(cfg, source, trained.get("held_out_of"), notes)
            classes = classes or listed
        if classes:
            config_data.set_classes(cfg, classes)
        merge_options(cfg, cfg_options)
        _keep_only_testing(cfg)
        if work_dir is None and source:
            config_data.keep_out_of(source, default_work_dir(cfg))
        # Apart from the training run's files, whose metrics.json and config it would replace.
        cfg.work_dir = str(work_dir or default_work_dir(cfg) / "test")
        cfg.load_from, cfg.resume = str(checkpoint), False
        splits = config_data.splits_of(cfg, "test")
        notes.add_problems(config_data.check_splits(splits))
        for split in splits:
            notes.info(config_data.describe_split("Test data", split))
        config_data.set_scorer(cfg, scorer)
        is_standard = any(map(is_standard_coco, config_data.metrics_of(cfg, "test")))
        if show_dir is not None and not (splits and is_standard):
            _let_mmdet_draw(cfg, Path(show_dir))

        runner = build_runner(cfg, launcher, notes, contents)
        del contents
        with blaming(f"Cannot build the test loader of {cfg.filename}"):
            evaluator = runner.test_evaluator
    with blaming("Cannot make the output folder"):
        for folder in filter(None, (show_dir, out and Path(out).parent)):
            Path(folder).mkdir(parents=True, exist_ok=True)
    if out is not None:
        evaluator.metrics.append(DumpDetResults(str(out), collect_device="gpu"))
    with fp32_predictions(runner.model) if amp else nullcontext():
        metrics = without_timings(runner.test())
    write_metrics(metrics, runner.work_dir)
    evaluation = evaluation_of(evaluator)
    write_report(runner, evaluation, metrics, notes.texts())
    if show_dir is not None and evaluation is not None:
        draw_every_photo(evaluation, Path(show_dir), _LEAST_SCORE_SHOWN)
    return metrics


def _use_data(
    cfg: Config, source: DataSource, held_out_of: str | None, notes: Notes
) -> tuple[str, ...]:
    """Return the data's classes. Of the file that training split, the held-out photos count."""
    split, serves_both = source.for_testing()
    config_data.check_splits([split])
    labels = config_data.labels_of(split)
    if serves_both and held_out_of == fingerprint(labels):
        split = split._replace(part="val")
    elif serves_both:
        notes.warn(f"All photos of {split.annotations} are scored, even any that were trained on.")
    config_data.set_split(cfg, "test", split)
    return labels.classes


def _let_mmdet_draw(cfg: Config, folder: Path) -> None:
    # It would put a relative folder under the log folder.
    hook = dict(type="DetVisualizationHook", draw=True, test_out_dir=str(folder.absolute()))
    cfg.merge_from_dict({"default_hooks.visualization": hook})


def _keep_only_testing(cfg: Config) -> None:
    training = ("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler")
    for key in (*training, "val_dataloader", "val_cfg", "val_evaluator"):
        cfg[key] = None
