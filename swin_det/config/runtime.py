"""The parts of a config that say how a run is carried out: workers, precision, logs and files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config

from swin_det.config.data import PHASES, metrics_of
from swin_det.config_dicts import nested_dicts, type_name
from swin_det.constants import EXECUTIONS
from swin_det.errors import InputError

_DEVICES_WITH_GRAPHS = ("cuda",)
_MOST_WORKERS_FOR_CPU, _MOST_WORKERS_FOR_GPU = 2, 8  # a CPU's steps need the cores themselves
_OUR_HOOK, _MMENGINES_HOOK = "LastAndBestHook", "CheckpointHook"
_MIXED_PRECISION = ("AmpOptimWrapper", "MixedPrecisionOptimWrapper")
_WHEN_TO_SAVE = {"interval", "by_epoch"}
_BACKENDS = dict(
    tensorboard="TensorboardVisBackend", wandb="WandbVisBackend", mlflow="MLflowVisBackend"
)


class Machine(NamedTuple):
    """What a run has to work with."""

    device: str = "cpu"
    processes: int = 1  # on all machines
    cores: int = 2  # for each process

    @property
    def workers(self) -> int:
        most = _MOST_WORKERS_FOR_CPU if self.device == "cpu" else _MOST_WORKERS_FOR_GPU
        return min(self.cores // 2, most)


def execution_on(device: str, asked: str) -> str:
    """Return the `--execution` that suits the device. On a GPU, "auto" is left to the model."""
    if asked not in EXECUTIONS:
        raise InputError(f"--execution takes {', '.join(EXECUTIONS)}, not {asked!r}.")
    if device in _DEVICES_WITH_GRAPHS:
        return asked
    if asked == "graphed":
        raise InputError(
            f"--execution graphed needs a CUDA GPU, and the device is {device}. "
            "--execution batched runs the same step without graphs."
        )
    return "stock" if asked == "auto" else asked  # a CPU would only pay for the padding


def set_workers(cfg: Config, workers: int) -> None:
    """Give this many to each loader whose `num_workers` is still the config's `auto_workers`."""
    for loader in filter(None, (cfg.get(f"{phase}_dataloader") for phase in PHASES)):
        if "auto_workers" in cfg and loader.get("num_workers") == cfg.auto_workers:
            loader["num_workers"] = workers
            loader["persistent_workers"] = bool(workers and loader.get("persistent_workers"))


def add_logger(cfg: Config, name: str) -> None:
    """Add a back end, unless the config has one of that kind, with options of its own."""
    backends = list((cfg.get("visualizer") or {}).get("vis_backends") or [])
    if _BACKENDS[name] not in map(type_name, backends):
        backends.append(dict(type=_BACKENDS[name]))
        cfg.merge_from_dict({"visualizer.vis_backends": backends})


def fuse_adamw(cfg: Config) -> None:
    """Have AdamW make one pass over each weight, unless the config says how it runs."""
    optimizer = cfg.optim_wrapper.get("optimizer")
    is_adamw = isinstance(optimizer, dict) and type_name(optimizer) in ("AdamW", "MuonAdamW")
    if is_adamw and not optimizer.keys() & {"fused", "foreach", "differentiable"}:
        optimizer["fused"] = True


def has_mixed_precision(config: Any) -> bool:
    return type_name(config.get("optim_wrapper") or {}) in _MIXED_PRECISION


def use_fp32(cfg: Config) -> None:
    cfg.optim_wrapper.type = "OptimWrapper"
    for key in ("loss_scale", "dtype", "use_fsdp"):
        cfg.optim_wrapper.pop(key, None)


def end_epochs(cfg: Config) -> None:
    """Give a run that counts epochs the sampler that draws the same images, an epoch at a time."""
    sampler = cfg.train_dataloader.get("sampler") or {}
    if "max_epochs" in cfg.train_cfg and type_name(sampler) == "InfiniteSampler":
        sampler["type"] = "DefaultSampler"


def drop_validation(cfg: Config) -> None:
    cfg.update(val_dataloader=None, val_cfg=None, val_evaluator=None)


def use_our_checkpointer(cfg: Config) -> None:
    """Put it in place of mmengine's hook, whose further options then ask it for extra files."""
    given = dict(cfg.setdefault("default_hooks", {}).get("checkpoint") or {})
    kind = type_name(given) if "type" in given else _MMENGINES_HOOK
    options = {k: v for k, v in given.items() if k not in ("type", "_scope_", "priority")}
    is_as_wanted = options.keys() <= _WHEN_TO_SAVE | {"extra_files"}
    if kind != _MMENGINES_HOOK and (kind != _OUR_HOOK or is_as_wanted):
        return
    hook = dict(type=_OUR_HOOK, **{key: options[key] for key in options.keys() & _WHEN_TO_SAVE})
    options = (options.pop("extra_files", None) or {}) | options
    if any(value is not None for key, value in options.items() if key not in _WHEN_TO_SAVE):
        hook["extra_files"] = options
    cfg.default_hooks["checkpoint"] = hook


def draw_with_mmdet(cfg: Config, folder: Path) -> None:
    out_dir = str(folder.absolute())  # a relative one would go under the log's
    hook = dict(type="DetVisualizationHook", draw=True, test_out_dir=out_dir)
    cfg.merge_from_dict({"default_hooks.visualization": hook})


def options_without_effect(cfg: Config) -> Iterator[str]:
    """Yield a warning for each option of mmdet's parts that ours, standing in for them, ignore."""
    metrics = [metric for phase in PHASES for metric in metrics_of(cfg, phase)]
    ours = [metric for metric in metrics if type_name(metric) == "NamedCocoMetric"]
    if any(metric.get("use_mp_eval") for metric in ours):
        yield "The metric's use_mp_eval has no effect, as one process scores quickly enough."
    if any(metric.get("sort_categories") for metric in ours):
        yield "The metric's sort_categories has no effect, as classes are matched by name."
    steps = nested_dicts([cfg.get(f"{phase}_dataloader") for phase in PHASES])
    if any(step.get("imdecode_backend", "cv2") != "cv2" for step in steps):
        yield "imdecode_backend has no effect on COCO-format data, which swin_det's reader loads."
