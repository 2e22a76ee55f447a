"""Overrides for the flags that set a few entries of a config."""

from mmengine.config import Config

from swin_det.errors import InputError, import_extra


def set_training_switches(
    cfg: Config, seed: int | None, amp: bool, auto_scale_lr: bool, tensorboard: bool
) -> None:
    if seed is not None:
        cfg.merge_from_dict({"randomness.seed": seed})
    if amp:
        cfg.optim_wrapper.type = "MixedPrecisionOptimWrapper"
    if auto_scale_lr:
        _enable_auto_scale_lr(cfg)
    if tensorboard:
        _add_tensorboard(cfg)


def _enable_auto_scale_lr(cfg: Config) -> None:
    if "base_batch_size" not in (cfg.get("auto_scale_lr") or {}):
        raise InputError("--auto-scale-lr needs auto_scale_lr.base_batch_size in the config.")
    cfg.auto_scale_lr.enable = True


def _add_tensorboard(cfg: Config) -> None:
    import_extra("tensorboard", "tensorboard")
    backends = list((cfg.get("visualizer") or {}).get("vis_backends") or [])
    if not any(backend["type"] == "TensorboardVisBackend" for backend in backends):
        backends.append(dict(type="TensorboardVisBackend"))
        cfg.merge_from_dict({"visualizer.vis_backends": backends})
