"""Score a checkpoint."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process

from swin_det.config import pixels
from swin_det.config.caps import cap_for, describe_cap, most_objects_in, set_max_detections
from swin_det.config.classes import COCO_NAMES, set_classes
from swin_det.config.data import metrics_of, set_data, set_scoring, settle_data
from swin_det.config.loading import default_work_dir, merge_options, require_keys
from swin_det.config.trained import config_for, read_detector
from swin_det.config.workers import fit_workers
from swin_det.constants import DEFAULT_SCORE
from swin_det.data.annotations import Annotations
from swin_det.data.holdout import fingerprint
from swin_det.data.identity import Identity
from swin_det.data.image_records import Leniency
from swin_det.data.source import DataSource
from swin_det.data.splits import Location, RunData, Split, read_data
from swin_det.engine.large_masks import DumpResults
from swin_det.engine.notes import Notes
from swin_det.engine.process import lock_work_dir, running_on
from swin_det.engine.runner import SwinDetRunner
from swin_det.errors import InputError
from swin_det.evaluation.coco import Metrics
from swin_det.evaluation.matches import find_mistakes
from swin_det.files import writing_to
from swin_det.plugin.amp import fp32_predictions
from swin_det.plugin.checkpoint_hook import without_timings, write_metrics
from swin_det.plugin.metric import evaluation_of, is_standard_coco
from swin_det.reporting.samples import draw_every_image
from swin_det.weights.checkpoint import Checkpoint
from swin_det.weights.zoo import Published


def evaluate(
    config: str | Path | None = None,
    checkpoint: str | Path | None = None,
    *,
    data: str | Path | None = None,
    val_file: str | Path | None = None,
    images: str | Path | None = None,
    skip_missing: bool = False,
    image_size: tuple[int, int] | None = None,
    batch_size: int | None = None,
    work_dir: str | Path | None = None,
    show_dir: str | Path | None = None,
    out: str | Path | None = None,
    amp: bool = False,
    scorer: str | None = None,
    max_detections: int | None = None,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str = "none",
) -> Metrics:
    """Score on the validation split, and return the metrics. The arguments are the flags of
    `swin-det test`. The classes, and any `--image-size` of training, come from the checkpoint,
    which needs no config: `evaluate("best.pth")`."""
    if out is not None and Path(out).suffix not in (".pkl", ".pickle"):
        raise InputError(f"--out writes a pickle, as mmdet does, so {out} must end in .pkl.")
    if checkpoint is None:
        config, checkpoint = None, config
    if checkpoint is None:
        raise InputError("Give the checkpoint to score.")
    show_dir, out = (Path(path).expanduser() if path else None for path in (show_dir, out))
    with running_on(device, launcher) as held:
        source, notes = DataSource(data, val_file=val_file, images=images), Notes()
        where = source.for_testing() if source else None  # before a download, as it may be wrong
        trained = read_detector(checkpoint)
        cfg = config_for(trained, config, image_size)
        require_keys(cfg, "test_dataloader", "test_cfg", "test_evaluator")
        notes.info(f"Checkpoint: {checkpoint}")
        if trained.choices.boxes_only:
            notes.warn("The checkpoint was trained without masks, so boxes alone are scored.")
        if size := cfg.get("image_size") or trained.choices.image_size:
            notes.info(f"Scoring at image size {max(size)}x{min(size)}.")
        if batch_size is not None:
            cfg.test_dataloader.batch_size = batch_size
        if amp:
            cfg.test_cfg.fp16 = True  # mmengine's name for autocast, which is bf16 on a CPU
        leniency = Leniency(skip_missing, extra_bands=pixels.takes_raw_files(cfg))
        splits = _use_data(cfg, *where, leniency, trained, notes) if where else {}
        for note in source.found.notes:
            notes.warn(note)
        if max_detections is not None:
            set_max_detections(cfg, max_detections)
        fit_workers(cfg)
        merge_options(cfg, cfg_options)

        _keep_only_testing(cfg)
        if work_dir is None:
            source.keep_out(default_work_dir(cfg))
        # Apart from the training run's files, whose metrics.json and config it would replace.
        cfg.work_dir = str(Path(work_dir or default_work_dir(cfg) / "test").expanduser())
        cfg.load_from, cfg.resume, cfg.launcher = str(checkpoint), False, launcher
        splits = settle_data(cfg, ("test",), splits, leniency)
        notes.describe(splits)
        _warn_of_misleading_scores(cfg, splits["test"], trained, notes)
        _read_as_in_training(cfg, splits, trained, notes)
        cap = max_detections or trained.choices.max_detections
        if trained.choices.tile:  # the model's cap is for one tile
            cap = max(cap_for(most_objects_in(splits["test"])), cap or 0)
        set_scoring(cfg, scorer=scorer, max_detections=cap)
        is_standard = any(map(is_standard_coco, metrics_of(cfg, "test")))
        if show_dir is not None and not (splits["test"] and is_standard):
            _let_mmdet_draw(cfg, show_dir)
        held.enter_context(lock_work_dir(cfg.work_dir, launcher))
        runner = SwinDetRunner.prepare(cfg, splits, trained, notes)
        published = trained.published
        del trained  # so that its tensors are freed once the model has them
        return _run(runner, published, amp, show_dir, out, notes)


def _run(
    runner: SwinDetRunner,
    published: Published | None,
    amp: bool,
    show_dir: Path | None,
    out: Path | None,
    notes: Notes,
) -> Metrics:
    for folder in filter(None, (show_dir, out.parent if out else None)):
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
    if out is not None:
        runner.test_evaluator.metrics.append(DumpResults(str(out), collect_device="gpu"))
    with fp32_predictions(runner.model) if amp else nullcontext():
        metrics = without_timings(runner.test())
    write_metrics(metrics, runner.work_dir)
    evaluation = evaluation_of(runner.test_evaluator)
    if published and evaluation and evaluation.truth.classes == COCO_NAMES:
        comparison = _beside_published(metrics, len(evaluation.truth.images), published)
        notes.info(comparison)
        runner.logger.info(comparison)
    summary = [find_mistakes(evaluation).advice] if evaluation else []
    for line in summary:
        runner.logger.info(line)
    runner.write_report(evaluation, metrics, notes, summary)
    if show_dir is not None and evaluation is not None and is_main_process():
        draw_every_image(evaluation, show_dir, DEFAULT_SCORE)
    return metrics


def _use_data(
    cfg: Config,
    location: Location,
    serves_both: bool,
    leniency: Leniency,
    trained: Checkpoint,
    notes: Notes,
) -> RunData:
    """Of a file that training divided, only the held-out images count."""
    (split,) = read_data({"test": [location]}, {}, leniency)["test"]
    if held_out := _held_out_of(split, trained):
        split = held_out
        notes.info("Training divided this file, so only the images that it held out are scored.")
    elif serves_both:
        notes.warn(f"All images of {location.file} are scored, even any that were trained on.")
    set_data(cfg, "test", split.location)
    if not trained.classes:
        set_classes(cfg, split.annotations.classes)
    return {"test": [split]}


def _read_as_in_training(cfg: Config, data: RunData, trained: Checkpoint, notes: Notes) -> None:
    if value_range := cfg.get("value_range") or trained.choices.value_range:
        pixels.set_value_range(cfg, data, value_range)
    elif not pixels.takes_raw_files(cfg) and any(
        image.get("is_deep") for split in data["test"] for image in split.annotations.images
    ):
        notes.warn(
            "The checkpoint knows no range for images of over 8 bits, so their high byte is kept. "
            "That leaves 10- to 14-bit data nearly black."
        )
    if tile := trained.choices.tile:
        pixels.set_tile(cfg, data, tile)
        notes.info(f"Scoring in tiles of {tile} pixels, as in training.")


def _held_out_of(split: Split, trained: Checkpoint) -> Split | None:
    if trained.choices.held_out_of != fingerprint(split.whole_file):
        return None
    held_out = split.held_out(trained.choices.covers_classes)
    ids = [{image["id"] for image in each.annotations.images} for each in (split, held_out)]
    # Another set may have the same names, such as 0001.jpg and so on.
    is_same = _was_trained_on(split.whole_file.only(ids[0] - ids[1]), trained)
    return held_out if is_same or not trained.choices.trained_on else None


def _was_trained_on(labels: Annotations, trained: Checkpoint) -> bool:
    saved = trained.choices.trained_on
    return bool(saved) and Identity(*saved).has_same_images(Identity.of([labels]))


def _warn_of_misleading_scores(
    cfg: Config, splits: list[Split], trained: Checkpoint, notes: Notes
) -> None:
    for split in splits:
        if _was_trained_on(split.annotations, trained):
            notes.warn(f"The checkpoint was trained on the images of {split.location.file}.")
        if warning := describe_cap(cfg.model, most_objects_in([split], trained.choices.tile)):
            notes.warn(warning)


def _beside_published(metrics: Metrics, images: int, published: Published) -> str:
    pairs = [("box", "bbox", published.box_ap), ("mask", "segm", published.mask_ap)]
    figures = [
        f"{title} AP {100 * ours:.1f} (authors: {theirs})"
        for title, kind, theirs in pairs
        if theirs and (ours := metrics.get(f"coco/{kind}_mAP")) is not None
    ]
    caveat = " The authors' figures are for the 5,000 images of val2017." * (images != 5000)
    return f"{published.name} on {images:,} COCO images: {', '.join(figures)}.{caveat}"


def _let_mmdet_draw(cfg: Config, folder: Path) -> None:
    # It would put a relative folder under the log folder.
    hook = dict(type="DetVisualizationHook", draw=True, test_out_dir=str(folder.absolute()))
    cfg.merge_from_dict({"default_hooks.visualization": hook})


def _keep_only_testing(cfg: Config) -> None:
    training = ("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler")
    for key in (*training, "val_dataloader", "val_cfg", "val_evaluator"):
        cfg[key] = None
