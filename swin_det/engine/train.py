"""Train a detector."""

import json
from collections.abc import Mapping
from math import ceil
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import barrier

from swin_det.config import caps, flags, masks, pixels, schedule
from swin_det.config.classes import follow_class_order, set_classes
from swin_det.config.data import set_data, set_scoring, settle_data
from swin_det.config.image_size import set_image_size, test_scale
from swin_det.config.loading import default_work_dir, load_config, merge_options, require_keys
from swin_det.config.replaced import fall_back_to_fp32, use_own_checkpoints
from swin_det.config.start import fit_to_start, use_start_recipe
from swin_det.config.trained import read_detector
from swin_det.config.workers import fit_workers
from swin_det.data import tiles
from swin_det.data.holdout import fingerprint
from swin_det.data.identity import Identity
from swin_det.data.image_records import Leniency
from swin_det.data.images import find_range
from swin_det.data.source import DataSource
from swin_det.data.splits import RunData, Split, read_data
from swin_det.engine.notes import Notes
from swin_det.engine.outcome import Outcome, summarize
from swin_det.engine.process import lock_work_dir, rank_and_count, running_on
from swin_det.engine.rehearsal import rehearse, require_class_count
from swin_det.engine.resuming import check_resumable, checkpoint_to_resume, restore_seed
from swin_det.engine.runner import SwinDetRunner
from swin_det.errors import InputError
from swin_det.evaluation.coco import Metrics
from swin_det.plugin.checkpoint_hook import BEST, LAST, METRICS, Best
from swin_det.plugin.metric import evaluation_of
from swin_det.weights.checkpoint import Checkpoint

_WHERE_TO_START = {"work_dir", "resume", "load_from"}


def train(
    config: str | Path,
    *,
    data: str | Path | None = None,
    train_file: str | Path | None = None,
    val_file: str | Path | None = None,
    images: str | Path | None = None,
    val_images: str | Path | None = None,
    skip_missing: bool = False,
    epochs: int | None = None,
    image_size: tuple[int, int] | None = None,
    tile: int | None = None,
    batch_size: int | None = None,
    accumulate: int | None = None,
    seed: int | None = None,
    work_dir: str | Path | None = None,
    resume: bool | str | Path = False,
    start_from: str | Path | None = None,
    amp: bool = False,
    auto_scale_lr: bool = False,
    tensorboard: bool = False,
    scorer: str | None = None,
    max_detections: int | None = None,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str = "none",
) -> Metrics:
    """Train, and return the last validation's metrics. The arguments are the command's flags;
    `start_from` is `--from`."""
    with running_on(device, launcher) as held:
        cfg = load_config(config)
        require_keys(cfg, "train_dataloader", "train_cfg", "optim_wrapper")
        source, notes = DataSource(data, train_file, val_file, images, val_images), Notes()
        options = dict(cfg_options or {})
        merge_options(cfg, {key: options.pop(key) for key in options.keys() & _WHERE_TO_START})
        folder = Path(work_dir or default_work_dir(cfg)).expanduser()
        cfg.work_dir, cfg.launcher = str(folder), launcher
        if is_locked := folder.is_dir():  # a new folder is made only once the input proves valid
            held.enter_context(lock_work_dir(folder, launcher))

        start = checkpoint_to_resume(cfg, resume, notes)
        cfg.resume = start is not None
        if start is not None:  # it stands in for the detector that its run started from
            cfg.load_from, start_from = start.source, start.choices.started_from
        if start_from is not None:
            cfg.started_from = str(start_from)  # see RunChoices
            use_start_recipe(cfg)
        if tile is not None:
            tiles.check_side(tile)
            image_size = image_size or (tile, tile)
        _set_recipe(cfg, epochs, image_size, batch_size, accumulate)
        if image_size and sorted(image_size) != sorted(cfg.image_size):
            notes.info(
                "The image size is rounded up to {}x{} for the neck.".format(*cfg.image_size)
            )
        flags.set_training_switches(cfg, seed, amp, auto_scale_lr, tensorboard)
        leniency = Leniency(skip_missing, extra_bands=pixels.takes_raw_files(cfg))
        splits = _use_data(cfg, source, start, leniency) if source else {}
        for note in source.found.notes:
            notes.warn(note)
        if source and masks.drop_stuff(cfg):
            notes.warn("--data has no stuff maps, so the model's semantic branch is left out.")
        fit_workers(cfg)
        merge_options(cfg, options)
        use_own_checkpoints(cfg)
        if warning := fall_back_to_fp32(cfg):
            notes.warn(warning)
        if work_dir is None:
            source.keep_out(folder)
        splits = settle_data(cfg, ("train", "val"), splits, leniency)
        _fit_to_images(cfg, splits, tile or cfg.get("tile"), start, notes)

        if not any(key.startswith(("train_cfg", "param_scheduler")) for key in options):
            images_in_epoch = _count_images(cfg, splits["train"])
            if length := schedule.fit_length(cfg, images_in_epoch, epochs, start and start.config):
                notes.info(length)

        if start is None and (first := start_from or cfg.get("load_from")):
            start, cfg.load_from = read_detector(first), str(first)
        if start is not None and start_from is not None:
            for note in fit_to_start(cfg, start, options):
                notes.info(note)
        notes.describe(splits)
        _fit_to_labels(cfg, splits["train"], notes)
        may_fit = bool(source) and not any("max_per_im" in str(each) for each in options.items())
        _set_caps(cfg, splits, max_detections, may_fit, notes)
        set_scoring(cfg, scorer=scorer)
        schedule_is_given = any(key.startswith("param_scheduler") for key in options)
        if (source or epochs is not None) and splits["train"] and not schedule_is_given:
            schedule.limit_warm_up(cfg, _total_steps(cfg, splits["train"]))

        if not is_locked:
            held.enter_context(lock_work_dir(folder, launcher))
        runner = _prepare(cfg, splits, start, notes)
        del splits, start  # they can take gigabytes, and the runner now has what it needs
        return _run(runner, notes)


def _run(runner: SwinDetRunner, notes: Notes) -> Outcome:
    runner.train()
    outcome, evaluation, folder = Outcome(), None, Path(runner.work_dir)
    if runner.val_loop is not None:
        barrier()
        evaluation = evaluation_of(runner.val_evaluator)
        outcome |= (
            json.loads((folder / METRICS).read_bytes()) if (folder / METRICS).exists() else {}
        )
    name, best = (
        (BEST, runner.best) if runner.best else (LAST, Best(runner.iter, outcome, evaluation))
    )
    outcome.summary = summarize(folder / name, best, runner.max_iters)
    notes.info(f"The scores are those of {name}, at step {best.step} with seed {runner.seed}.")
    runner.write_report(best.evaluation, best.metrics, notes, outcome.summary)
    return outcome


def _set_recipe(
    cfg: Config,
    epochs: int | None,
    size: tuple[int, int] | None,
    batch: int | None,
    accumulate: int | None,
) -> None:
    if epochs is not None:
        schedule.set_epochs(cfg, epochs)
    if size is not None:
        set_image_size(cfg, size)
    if batch is not None:
        cfg.train_dataloader.batch_size = batch
    if accumulate is not None:
        schedule.set_accumulation(cfg, accumulate)


def _set_caps(cfg: Config, data: RunData, given: int | None, may_fit: bool, notes: Notes) -> None:
    splits, tile = [split for each in data.values() for split in each], cfg.get("tile")
    most = caps.most_objects_in(splits, tile)
    if given is not None:
        caps.set_max_detections(cfg, given)
    elif may_fit and (given := caps.fit_caps(cfg, most)):
        notes.info(f"An image has {most} objects, so --max-detections is set to {given}.")
    if may_fit and caps.fit_proposals(cfg, most):
        notes.info(f"An image has {most} objects, so testing keeps {cfg.proposals} proposals.")
    if warning := caps.describe_cap(cfg.model, most):
        notes.warn(warning)
    in_all_tiles = max(caps.cap_for(caps.most_objects_in(splits)), given or 0)
    set_scoring(cfg, max_detections=in_all_tiles if tile else given)


def _fit_to_images(
    cfg: Config, data: RunData, tile: int | None, resumed: Checkpoint | None, notes: Notes
) -> None:
    labels, value_range = [split.annotations for split in data["train"]], cfg.get("value_range")
    if resumed is not None:
        value_range = resumed.choices.value_range
    elif value_range is None and not pixels.takes_raw_files(cfg):
        value_range = find_range([image for each in labels for image in each.images])
    if value_range is not None:
        pixels.set_value_range(cfg, data, value_range)
        notes.info("Images of over 8 bits are scaled from {:g} to {:g}.".format(*cfg.value_range))
    if pixels.drop_unfit_jitter(cfg):
        notes.warn("YOLOXHSVRandomAug is left out, as the images are not loaded as 8-bit colour.")
    if tile is not None:
        pixels.set_tile(cfg, data, tile)
    elif size := test_scale(cfg):
        for note in filter(None, (tiles.small_objects_note(each, size) for each in labels)):
            notes.warn(note)


def _use_data(
    cfg: Config, source: DataSource, resumed: Checkpoint | None, leniency: Leniency
) -> RunData:
    training, validation = source.for_training()
    if resumed is not None and not resumed.choices.covers_classes:
        training, validation = (
            each._replace(covers_classes=False) for each in (training, validation)
        )
    data = read_data({"train": [training], "val": [validation]}, {}, leniency)
    set_data(cfg, "train", training)
    set_data(cfg, "val", validation)
    set_data(cfg, "test", validation)
    labels = data["train"][0].whole_file
    if not labels.instances:
        raise InputError(f"{labels.path} has no annotations to train on. Export it with labels.")
    set_classes(cfg, labels.classes)
    if training.part is not None:
        cfg.held_out_of = fingerprint(labels)  # see RunChoices
        cfg.covers_classes = training.covers_classes
    return data


def _fit_to_labels(cfg: Config, training: list[Split], notes: Notes) -> None:
    labels = [split.annotations for split in training]
    if labels and masks.wants_masks(cfg) and not any(each.has_masks for each in labels):
        masks.drop_masks(cfg)
        notes.warn("The training data has no masks, so this run trains and scores boxes alone.")
    if masks.wants_masks(cfg) and (steps := masks.steps_without_masks(cfg)):
        masks.drop_masks(cfg, cause := f"{' and '.join(steps)} cannot move masks")
        notes.warn(
            f"{cause}, so this run trains and scores boxes alone. CachedMosaic, CachedMixUp and "
            "Rotate keep them."
        )
    if labels:  # see RunChoices
        cfg.category_ids = [[name, key] for key, name in labels[0].categories.items()]
        cfg.trained_on = list(Identity.of(labels))
    masks.fit_to_mask_forms(cfg, labels)


def _total_steps(cfg: Config, training: list[Split]) -> int:
    processes = rank_and_count(cfg.launcher)[1]
    batch, steps = cfg.train_dataloader.get("batch_size", 1), cfg.train_cfg.get("max_iters")
    length = steps or cfg.train_cfg.get("max_epochs")
    if not all(isinstance(count, int | float) and count > 0 for count in (batch, length)):
        raise InputError(f"The batch size ({batch!r}) and run length ({length!r}) must be above 0.")
    return steps or ceil(_count_images(cfg, training) / (batch * processes)) * length


def _count_images(cfg: Config, training: list[Split]) -> int:
    labels, tile = [split.annotations for split in training], cfg.get("tile")
    return sum(len(list(tiles.crops_of(each, tile)) if tile else each.images) for each in labels)


def _prepare(cfg: Config, data: RunData, start: Checkpoint | None, notes: Notes) -> SwinDetRunner:
    cfg.total_batch_size = (
        cfg.train_dataloader.get("batch_size", 1) * rank_and_count(cfg.launcher)[1]
    )
    if start is not None:
        follow_class_order(cfg, start.classes)
    resumed = start if cfg.get("resume") else None
    if resumed is not None:
        restore_seed(cfg, resumed, notes)
    runner = SwinDetRunner.prepare(cfg, data, start, notes)
    if resumed is not None:
        check_resumable(runner, resumed)
    else:
        require_class_count(cfg.model, runner.train_dataloader.dataset.metainfo.get("classes", ()))
        rehearse(runner)
    return runner
