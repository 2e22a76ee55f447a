"""Write a `RunSpec` into a config. Every command's choices get there this way, and no other."""

from copy import deepcopy

from mmengine.config import Config

from swin_det.config import classes, data, flips, limits, masks, pixels, runtime, schedule, start
from swin_det.config.earlier_lite import use_plain_box_heads
from swin_det.config.image_size import set_image_size
from swin_det.config.loading import merge_options
from swin_det.config.model import set_pruning, use_our_backbone
from swin_det.errors import InputError
from swin_det.run_spec import RunSpec

_TRAINING_PARTS = ("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler")
_VALIDATION_PARTS = ("val_dataloader", "val_cfg", "val_evaluator")


def apply(cfg: Config, spec: RunSpec) -> Config:
    """Return a copy of `cfg` that does what `spec` says.

    `--cfg-options` come after the settings, and so have the last word on each. What the data and
    the checkpoint require comes after them, as it must also hold for any parts that they replace.
    """
    cfg = deepcopy(cfg)
    if spec.started_from is not None:  # a config may hold gentler settings for trained heads
        merge_options(cfg, (cfg.get("from_detector") or {}).get("options"))
    _set_data_and_model(cfg, spec)
    _set_schedule(cfg, spec)
    _set_switches(cfg, spec)
    merge_options(cfg, spec.overrides.values)
    _meet_requirements(cfg, spec)
    if spec.work_dir is not None:
        _set_up_runner(cfg, spec)
    return cfg


def _set_data_and_model(cfg: Config, spec: RunSpec) -> None:
    if spec.image_size is not None:
        set_image_size(cfg, spec.image_size)
    for phase, location in spec.data.items():
        data.set_data(cfg, phase, location)
    if spec.things_only:
        masks.drop_stuff(cfg)
    if spec.start is not None:
        start.take_from_start(cfg, spec.start)
    if spec.classes is not None:
        classes.set_classes(cfg, spec.classes)
    test_cfg = cfg.model.get("test_cfg")
    if spec.max_detections is not None:
        limits.set_max_detections(test_cfg, spec.max_detections, limits.query_count(cfg.model))
    if spec.proposals is not None and "proposals" in spec.given:
        limits.set_proposals(test_cfg, spec.proposals)
    elif spec.proposals is not None:
        limits.raise_proposals(test_cfg, spec.proposals)


def _set_schedule(cfg: Config, spec: RunSpec) -> None:
    if spec.epochs is not None:
        schedule.set_epochs(cfg, spec.epochs)
    if spec.accumulate is not None:
        schedule.set_accumulation(cfg, spec.accumulate)
    if spec.warm_up_steps is not None:
        schedule.limit_warm_up(cfg, spec.warm_up_steps)
    if spec.val_interval is not None:
        schedule.set_val_interval(cfg, spec.val_interval)


def _set_switches(cfg: Config, spec: RunSpec) -> None:
    if spec.batch_size is not None:
        cfg[f"{spec.phases[0]}_dataloader"].batch_size = spec.batch_size
    if spec.workers is not None:
        runtime.set_workers(cfg, spec.workers)
    if spec.seed is not None:
        cfg.merge_from_dict({"randomness.seed": spec.seed})
    if spec.amp and spec.trains:
        cfg.optim_wrapper.type = "MixedPrecisionOptimWrapper"
    elif spec.amp:
        cfg.test_cfg.fp16 = True  # mmengine's name for autocast, which is bf16 on a CPU
    elif spec.no_amp and runtime.has_mixed_precision(cfg):
        runtime.use_fp32(cfg)
    if spec.auto_scale_lr:
        if "base_batch_size" not in (cfg.get("auto_scale_lr") or {}):
            raise InputError("--auto-scale-lr needs auto_scale_lr.base_batch_size in the config.")
        cfg.auto_scale_lr.enable = True
    for logger in spec.log:
        runtime.add_logger(cfg, logger)


def _meet_requirements(cfg: Config, spec: RunSpec) -> None:
    for phase in spec.phases:
        data.use_our_readers(cfg, phase)
        if spec.value_range is not None:
            pixels.set_value_range(cfg, phase, spec.value_range)
        if spec.tile is not None:
            pixels.set_tile(cfg, phase, spec.tile)
        if spec.views:
            pixels.give_whole_images(cfg, phase)
    data.set_scoring(cfg, scorer=spec.scorer, max_detections=spec.scored_detections)
    if spec.classes is not None:
        classes.follow_class_order(cfg, spec.classes)
    if spec.boxes_only:
        masks.drop_masks(cfg)
    masks.allow_mask_forms(cfg, spec.has_rle_masks, spec.lacks_some_masks)
    if spec.no_flip:
        flips.drop_flips(cfg)
    if spec.drops_colour_jitter:
        pixels.drop_colour_jitter(cfg)
    if spec.uses_our_backbone:
        use_our_backbone(cfg.model)
    if spec.uses_plain_box_heads:
        use_plain_box_heads(cfg.model)
    if spec.uses_adamw:
        cfg.optim_wrapper.optimizer.type = "AdamW"
    if spec.prunes_stages is not None:
        set_pruning(cfg.model, spec.prunes_stages)
    if spec.falls_back_to_fp32:
        runtime.use_fp32(cfg)
    if spec.fuses_optimizer:
        runtime.fuse_adamw(cfg)


def _set_up_runner(cfg: Config, spec: RunSpec) -> None:
    cfg.work_dir, cfg.launcher = str(spec.work_dir), spec.launcher
    cfg.load_from, cfg.resume = spec.load_from, spec.resume
    if spec.resume and spec.seed is not None:  # the order of the data follows from the seed
        cfg.merge_from_dict({"randomness.seed": spec.seed})
    if spec.trains:
        runtime.use_our_checkpointer(cfg)
    else:
        cfg.update(dict.fromkeys(_TRAINING_PARTS + _VALIDATION_PARTS))
        cfg.merge_from_dict({"default_hooks.checkpoint": None})
    if spec.mmdet_draws_to is not None:
        folder = str(spec.mmdet_draws_to.absolute())  # a relative one would go under the log's
        hook = dict(type="DetVisualizationHook", draw=True, test_out_dir=folder)
        cfg.merge_from_dict({"default_hooks.visualization": hook})
