"""Write a `Plan` into a config. Every command's choices get there this way, and no other."""

from copy import deepcopy

from mmengine.config import Config

from swin_det.choices import Plan
from swin_det.config import classes, data, flips, limits, masks, pixels, runtime, schedule, start
from swin_det.config.image_size import set_image_size
from swin_det.config.loading import merge_options
from swin_det.errors import InputError
from swin_det.work_folder import SPLIT, WorkFolder

_TRAINING_PARTS = ("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler")
_VALIDATION_PARTS = ("val_dataloader", "val_cfg", "val_evaluator")


def apply(cfg: Config, plan: Plan) -> Config:
    """Return a copy of `cfg` that does what `plan` says.

    `--cfg-options` come after the settings, and so have the last word on each. What the data and
    the checkpoint require comes after them, as it must also hold for any parts that they replace.
    """
    cfg = deepcopy(cfg)
    if plan.record.started_from is not None:  # a config may hold gentler settings for trained heads
        merge_options(cfg, (cfg.get("from_detector") or {}).get("options"))
    _set_data_and_model(cfg, plan)
    _set_schedule(cfg, plan)
    _set_switches(cfg, plan)
    merge_options(cfg, plan.request.overrides.values)
    _meet_requirements(cfg, plan)
    if plan.work_dir is not None:
        _set_up_runner(cfg, plan)
    return cfg


def _set_data_and_model(cfg: Config, plan: Plan) -> None:
    if plan.record.image_size is not None:
        set_image_size(cfg, plan.record.image_size)
    for phase, location in plan.data.items():
        data.set_data(cfg, phase, location)
    if plan.record.things_only:
        masks.drop_stuff(cfg)
    if plan.start is not None:
        start.take_from_start(cfg, plan.start)
    if plan.classes is not None:
        classes.set_classes(cfg, plan.classes)
    test_cfg = cfg.model.get("test_cfg")
    if plan.record.max_detections is not None:
        limits.set_max_detections(
            test_cfg, plan.record.max_detections, limits.query_count(cfg.model)
        )
    if plan.request.proposals is not None:
        limits.set_proposals(test_cfg, plan.request.proposals)
    elif plan.record.proposals is not None:
        limits.raise_proposals(test_cfg, plan.record.proposals)


def _set_schedule(cfg: Config, plan: Plan) -> None:
    if plan.record.epochs is not None:
        schedule.set_epochs(cfg, plan.record.epochs)
    if plan.request.accumulate is not None:
        schedule.set_accumulation(cfg, plan.request.accumulate)
    if plan.record.warm_up_steps is not None:
        schedule.limit_warm_up(cfg, plan.record.warm_up_steps)
    if plan.val_interval is not None:
        schedule.set_val_interval(cfg, plan.val_interval)


def _set_switches(cfg: Config, plan: Plan) -> None:
    if plan.request.batch_size is not None:
        cfg[f"{plan.phases[0]}_dataloader"].batch_size = plan.request.batch_size
    if plan.workers is not None:
        runtime.set_workers(cfg, plan.workers)
    if plan.request.seed is not None:
        cfg.merge_from_dict({"randomness.seed": plan.request.seed})
    if plan.amp and plan.trains:
        cfg.optim_wrapper.type = "MixedPrecisionOptimWrapper"
    elif plan.amp:
        cfg.test_cfg.fp16 = True  # mmengine's name for autocast, which is bf16 on a CPU
    elif plan.request.amp is False and runtime.has_mixed_precision(cfg):
        runtime.use_fp32(cfg)
    if plan.request.auto_scale_lr:
        if "base_batch_size" not in (cfg.get("auto_scale_lr") or {}):
            raise InputError("--auto-scale-lr needs auto_scale_lr.base_batch_size in the config.")
        cfg.auto_scale_lr.enable = True
    for logger in plan.request.loggers:
        runtime.add_logger(cfg, logger)


def _meet_requirements(cfg: Config, plan: Plan) -> None:
    for phase in plan.phases:
        data.use_our_readers(cfg, phase)
        if plan.record.value_range is not None:
            pixels.set_value_range(cfg, phase, plan.record.value_range)
        if plan.record.tile is not None:
            pixels.set_tile(cfg, phase, plan.record.tile)
        if plan.views:
            pixels.give_whole_images(cfg, phase)
    data.set_scoring(cfg, scorer=plan.request.scorer, max_detections=plan.scored_detections)
    if plan.classes is not None:
        classes.follow_class_order(cfg, plan.classes)
    trained = (classes.training_classes(cfg) or classes.COCO_NAMES) if plan.trains else ()
    classes.set_prompt(cfg.model, trained or plan.classes or (), plan.request.prompt)
    if plan.record.boxes_only:
        masks.drop_masks(cfg)
    if plan.record.no_flip:
        flips.drop_flips(cfg)
    for edit in plan.edits:
        edit(cfg)


def _set_up_runner(cfg: Config, plan: Plan) -> None:
    assert plan.work_dir is not None
    cfg.work_dir, cfg.launcher = str(plan.work_dir), plan.request.launcher
    cfg.load_from, cfg.resume = plan.load_from, plan.resumes
    if plan.resumes:  # the order of the data follows from the seed
        cfg.merge_from_dict({"randomness.seed": plan.resumed_seed})
    if plan.trains:
        data.set_split_file(cfg, WorkFolder(plan.work_dir) / SPLIT if plan.lists_split else None)
        runtime.use_our_checkpointer(cfg)
        runtime.end_epochs(cfg)
    else:
        cfg.update(dict.fromkeys(_TRAINING_PARTS + _VALIDATION_PARTS))
        cfg.merge_from_dict({"default_hooks.checkpoint": None})
