"""The options of mmdet's and mmengine's parts that ours stand in for."""

from collections.abc import Iterator

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.hooks import CheckpointHook

from swin_det.config.data import PHASES, metrics_of
from swin_det.config.loading import config_errors, nested_dicts
from swin_det.config.vetting import type_name
from swin_det.errors import InputError

_OURS, _MMENGINES = "LastAndBestHook", "CheckpointHook"
_WHEN = {"interval", "by_epoch"}
_BEFORE_OURS = 85  # so that last.pth records which files the other hook keeps


def use_own_checkpoints(cfg: Config) -> None:
    """Ours always keeps last.pth and best.pth. Where the config asks for more, mmengine's hook
    runs beside it."""
    given = dict(cfg.setdefault("default_hooks", {}).get("checkpoint") or {})
    kind = type_name(given) if "type" in given else _MMENGINES
    options = {k: v for k, v in given.items() if k not in ("type", "_scope_", "priority")}
    for_ours = _WHEN | {key for key in ("save_best", "rule") if isinstance(options.get(key), str)}
    if kind != _MMENGINES and (kind != _OURS or options.keys() <= for_ours):
        return
    ours = dict(type=_OURS, **{key: options[key] for key in options.keys() & _WHEN})
    if any(value is not None for key, value in options.items() if key not in _WHEN):
        is_remote = "://" in str(options.get("out_dir"))
        if is_remote or options.get("backend_args") or options.get("file_client_args"):
            raise InputError(
                "Checkpoints are written to local folders only. Leave out the checkpoint hook's "
                "backend_args, and give out_dir as a path."
            )
        with config_errors("Cannot use the checkpoint hook's options"):
            theirs = CheckpointHook(**options)
        if theirs.args:
            raise InputError(f"The checkpoint hook has no option {', '.join(theirs.args)}.")
        if theirs.save_best:
            ours.update(save_best=theirs.key_indicators[0], rule=theirs.rules[0] or "greater")
        more = dict(type=_MMENGINES, interval=1, priority=_BEFORE_OURS) | options
        cfg.default_hooks["more_checkpoints"] = more
    cfg.default_hooks["checkpoint"] = ours


def fall_back_to_fp32(cfg: Config) -> str | None:
    """mmengine's mixed precision refuses a CPU, where 16 bits are seldom faster. Returns a note."""
    if get_device() != "cpu" or type_name(cfg.optim_wrapper) != "AmpOptimWrapper":
        return None
    cfg.optim_wrapper.type = "OptimWrapper"
    for key in ("loss_scale", "dtype", "use_fsdp"):
        cfg.optim_wrapper.pop(key, None)
    return "The config's AmpOptimWrapper needs a GPU, so this run is in fp32. --amp gives bf16."


def options_without_effect(cfg: Config) -> Iterator[str]:
    """A warning for each."""
    metrics = [metric for phase in PHASES for metric in metrics_of(cfg, phase)]
    ours = [metric for metric in metrics if metric["type"] == "NamedCocoMetric"]
    if any(metric.get("use_mp_eval") for metric in ours):
        yield "The metric's use_mp_eval has no effect. For faster scoring, use --scorer hotcoco."
    if any(metric.get("sort_categories") for metric in ours):
        yield "The metric's sort_categories has no effect, as classes are matched by name."
    steps = nested_dicts([cfg.get(f"{phase}_dataloader") for phase in PHASES])
    if any(step.get("imdecode_backend", "cv2") != "cv2" for step in steps):
        yield "imdecode_backend has no effect on COCO-format data, which swin_det's reader loads."
