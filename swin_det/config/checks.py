"""Refuse, before any work, a config whose settings would be ignored or would spoil the images."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

from mmengine.config import Config

from swin_det.config.data import PHASES
from swin_det.config.loading import merge_options
from swin_det.config.parts import is_swin_variant
from swin_det.config_dicts import Overrides, nested_dicts, type_name
from swin_det.data.labels.splits import Phase
from swin_det.errors import InputError

_WHERE_MMDET_2_KEYS_GO = dict(
    checkpoint_config="default_hooks.checkpoint",
    data="train_dataloader, val_dataloader and test_dataloader",
    dist_params="env_cfg.dist_cfg",
    evaluation="val_evaluator and train_cfg.val_interval",
    fp16="--amp",
    log_config="default_hooks.logger",
    lr_config="param_scheduler",
    momentum_config="param_scheduler",
    optimizer="optim_wrapper.optimizer",
    optimizer_config="optim_wrapper",
    resume_from="--resume",
    runner="train_cfg",
    total_epochs="train_cfg.max_epochs",
    workflow="train_cfg.val_interval",
)
# The top-level entries that mmengine's runner or swin_det reads. Any other is only a variable.
_SETTINGS = """
    activation_checkpointing auto_amp auto_epochs auto_proposals auto_scale_lr auto_workers compile
    custom_hooks data_preprocessor default_hooks default_scope efficient_conv_bn_eval env_cfg
    experiment_name find_unused_parameters from_detector load_from log_level log_processor model
    model_wrapper_cfg optim_wrapper param_scheduler randomness resume sync_bn test_cfg
    test_dataloader test_evaluator train_cfg train_dataloader tta_pipeline val_cfg val_dataloader
    val_evaluator value_range visualizer work_dir
""".split()  # noqa: SIM905


def require_obeyed(
    cfg: Config, overrides: Overrides, phases: Sequence[Phase], resumes: bool = False
) -> None:
    """Raise for all that is wrong at once. A run that resumes keeps its normalisation."""
    merged = deepcopy(cfg)
    merge_options(merged, overrides.values)
    faults = [*_ignored_keys(cfg, merged, overrides), *_other_runners(merged)]
    if "train" in phases:
        faults += _unfit_for_training(merged)
    if not resumes:
        faults += _normalisation_faults(merged, phases)
    if faults:
        raise InputError("\n  ".join([f"{cfg.filename} cannot be run as it is.", *faults]))


def _ignored_keys(cfg: Config, merged: Config, overrides: Overrides) -> Iterator[str]:
    for key, place in _WHERE_MMDET_2_KEYS_GO.items():
        if (value := merged.get(key)) and not any(
            _is_variable(key, value, c) for c in (cfg, merged)
        ):
            yield f"`{key}` is a key of mmdet 2, and would be ignored. It now goes in {place}."
    for path in overrides.values:
        key = path.partition(".")[0]
        if key not in (*_SETTINGS, *_WHERE_MMDET_2_KEYS_GO, "runner_type", "strategy"):
            yield (
                f"--cfg-options {path} would have no effect, as nothing reads `{key}` once the "
                "config is loaded. Set the entry that uses it, such as train_cfg.max_epochs."
            )


def _is_variable(key: str, value: Any, cfg: Config) -> bool:
    """Return whether a setting takes the value, as in `dict(optimizer=optimizer)`."""
    if key == "total_epochs":
        return value == (cfg.get("train_cfg") or {}).get("max_epochs")
    if not isinstance(value, dict):
        return key == "data"
    if key == "optimizer":
        in_use = (cfg.get("optim_wrapper") or {}).get("optimizer") or {}
        return all(in_use.get(name) == value[name] for name in value)
    loaders = list(nested_dicts([cfg.get(f"{phase}_dataloader") for phase in PHASES]))
    return key == "data" and all(part in loaders for part in value.values())


def _other_runners(cfg: Config) -> Iterator[str]:
    for key in ("runner_type", "strategy"):
        if cfg.get(key) not in (None, "Runner"):
            yield (
                f"`{key}` would be ignored, as swin-det has one runner. Remove it, or use mmdet's "
                "script: swin-det run train CONFIG"
            )


def _unfit_for_training(cfg: Config) -> Iterator[str]:
    constructor = str((cfg.get("optim_wrapper") or {}).get("constructor"))
    if constructor.endswith("LearningRateDecayOptimizerConstructor") and _swins_in(cfg):
        yield (
            f"{constructor} knows only ConvNeXt's layers. For rates that fall with depth, set "
            "constructor='SwinLayerDecay' and paramwise_cfg=dict(decay_rate=0.9)."
        )
    sampler = type_name(cfg.train_dataloader.get("sampler") or {})
    if sampler.endswith("MultiSourceSampler") and "max_epochs" in cfg.train_cfg:
        yield f"{sampler} has no epochs. Use an IterBasedTrainLoop, with max_iters."


def _normalisation_faults(cfg: Config, phases: Sequence[Phase]) -> Iterator[str]:
    preprocessor = cfg.model.get("data_preprocessor") or cfg.get("data_preprocessor")
    if not preprocessor:
        yield (
            "The model has no data_preprocessor, which normalises and pads the images. Give it "
            "dict(type='DetDataPreprocessor', mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, "
            "57.375], bgr_to_rgb=True, pad_size_divisor=32), and drop Normalize from the pipelines."
        )
        return
    if not type_name(preprocessor).endswith("DetDataPreprocessor"):  # it may do anything
        return
    loaders = [key for phase in phases if cfg.get(key := f"{phase}_dataloader")]
    with_step = [key for key in loaders if "Normalize" in map(type_name, nested_dicts(cfg[key]))]
    if preprocessor.get("mean") is not None:
        for key in with_step:
            yield (
                f"Images would be normalised twice: by Normalize in {key}, and by the model's "
                "data_preprocessor. Remove the step."
            )
    elif with_step != loaders and (with_step or ("train" in phases and _is_pretrained(cfg))):
        yield (
            f"Images of {' and '.join(key for key in loaders if key not in with_step)} would not "
            "be normalised. Give the model's data_preprocessor the mean and std of its weights."
        )


def _swins_in(cfg: Config) -> list[dict[str, Any]]:
    return [
        node
        for node in nested_dicts(cfg.model)
        if "Swin" in type_name(node) or is_swin_variant(node)
    ]


def _is_pretrained(cfg: Config) -> bool:
    return any(swin.get("init_cfg") or swin.get("pretrained") for swin in _swins_in(cfg))
