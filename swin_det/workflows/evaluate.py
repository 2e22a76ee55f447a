"""Score a checkpoint."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_det.data.annotations import read_annotations
from swin_det.data.layouts import find_split
from swin_det.errors import InputError
from swin_det.plugin.amp import fp32_predictions
from swin_det.plugin.checkpoint_hook import without_timings, write_metrics
from swin_det.weights.reading import class_names, read_checkpoint
from swin_det.workflows.config import (
    blaming,
    build_runner,
    default_work_dir,
    load_config,
    merge_options,
)
from swin_det.workflows.config_data import check_data, set_classes, set_split
from swin_det.workflows.config_scaling import set_image_size

from mmdet.evaluation import DumpDetResults


def evaluate(
    config: str | Path,
    checkpoint: str | Path,
    *,
    data: str | Path | None = None,
    image_size: tuple[int, int] | None = None,
    batch_size: int | None = None,
    work_dir: str | Path | None = None,
    show_dir: str | Path | None = None,
    out: str | Path | None = None,
    amp: bool = False,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str = "none",
) -> dict[str, float]:
    """Score on the validation split, and return the metrics. The arguments are the flags of
    `swin-det test`. The classes, and any `--image-size` of training, come from the checkpoint."""
    if out is not None and Path(out).suffix not in (".pkl", ".pickle"):
        raise InputError(f"--out writes a pickle, as mmdet does, so {out} must end in .pkl.")
    cfg = load_config(config)
    if not all(cfg.get(key) for key in ("test_dataloader", "test_cfg", "test_evaluator")):
        raise InputError(f"{cfg.filename} needs test_dataloader, test_cfg and test_evaluator.")
    contents = read_checkpoint(checkpoint)
    meta, classes = contents.get("meta", {}), class_names(contents)
    if data is not None:
        split = find_split(Path(data).expanduser(), "val")
        set_split(cfg, "test", split)
        classes = classes or read_annotations(split.annotations).classes
    if classes:
        set_classes(cfg, classes)
    if image_size := image_size or meta.get("cfg_dict", {}).get("image_size"):
        set_image_size(cfg, image_size)
    if batch_size is not None:
        cfg.test_dataloader.batch_size = batch_size
    if amp:
        cfg.test_cfg.fp16 = True  # mmengine's name for autocast, which is bf16 on a CPU
    if show_dir is not None:
        # mmdet would put a relative folder under the log folder.
        pictures = str(Path(show_dir).absolute())
        hook = dict(type="DetVisualizationHook", draw=True, test_out_dir=pictures)
        cfg.merge_from_dict({"default_hooks.visualization": hook})
    merge_options(cfg, cfg_options)
    _keep_only_testing(cfg)
    # Apart from the training run's files, whose metrics.json and config it would replace.
    cfg.work_dir = str(work_dir or default_work_dir(cfg) / "test")
    cfg.load_from, cfg.resume = str(checkpoint), False
    check_data(cfg, "test")

    runner = build_runner(cfg, launcher)
    with blaming(f"Cannot build the test loader of {cfg.filename}"):
        evaluator = runner.test_evaluator
    with blaming("Cannot make the output folder"):
        for folder in filter(None, (show_dir, out and Path(out).parent)):
            Path(folder).mkdir(parents=True, exist_ok=True)
    if out is not None:
        evaluator.metrics.append(DumpDetResults(out_file_path=str(out)))
    if image_size:
        runner.logger.info(f"Scoring at image size {max(image_size)}x{min(image_size)}.")
    with fp32_predictions(runner.model) if amp else nullcontext():
        metrics = without_timings(runner.test())
    write_metrics(metrics, runner.work_dir)
    return metrics


def _keep_only_testing(cfg: Config) -> None:
    training = ("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler")
    for key in (*training, "val_dataloader", "val_cfg", "val_evaluator"):
        cfg[key] = None
