"""mmengine's runner, with strict and safe loading, exact resuming and a quiet console."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from mmengine.dist import all_gather_object
from mmengine.logging import MMLogger
from mmengine.runner import BaseLoop, Runner
from mmengine.visualization import Visualizer
from torch import nn
from torch.utils.data import DataLoader

from swin_det.compat import mmengine_cpu_processes, torch_persistent_workers
from swin_det.errors import InputError, some_of
from swin_det.plugin.backbone import SwinBackbone
from swin_det.plugin.checkpoint_hook import LAST
from swin_det.plugin.classes import class_weight_names
from swin_det.plugin.console import ProgressHook, tidy_log
from swin_det.plugin.faults import PREDICTING_REMEDY, TRAINING_REMEDY, bare, explaining_faults
from swin_det.plugin.history import HistoryHook
from swin_det.plugin.loops import RESUMABLE_LOOPS, LoopHook
from swin_det.weights.layouts import Weights, find_swin, under_prefix
from swin_det.weights.matching import describe_mismatch
from swin_det.weights.reading import class_names, read_checkpoint

from mmdet.models import FPN


class SwinDetRunner(Runner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.already_read: dict[str, dict[str, Any]] = {}  # checkpoints, by their source
        self.history, self._progress = HistoryHook(), ProgressHook()
        self.register_hook(self.history)
        self.register_hook(self._progress)
        self.register_hook(LoopHook())

    def train(self) -> nn.Module:
        with self._tidying_up(), explaining_faults(TRAINING_REMEDY):
            return super().train()

    def test(self) -> dict[str, Any]:
        with self._tidying_up(), explaining_faults(PREDICTING_REMEDY):
            return super().test()

    @contextmanager
    def _tidying_up(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._progress.close()
            for loop in (self._train_loop, self._val_loop, self._test_loop):
                if isinstance(loop, BaseLoop) and isinstance(loop.dataloader, DataLoader):
                    torch_persistent_workers.end(loop.dataloader)

    def build_train_loop(self, loop: BaseLoop | dict[str, Any]) -> BaseLoop:
        if isinstance(loop, dict):
            options = {key: value for key, value in loop.items() if key != "_scope_"}
            by_epoch = options.pop("by_epoch", None)
            kind = options.pop("type", "EpochBasedTrainLoop" if by_epoch else "IterBasedTrainLoop")
            if resumable := RESUMABLE_LOOPS.get(getattr(kind, "__name__", kind)):
                return resumable(self, self._train_dataloader, **options)
        return super().build_train_loop(loop)

    def load_or_resume(self) -> None:
        super().load_or_resume()
        if self._train_loop is not None and len(set(all_gather_object(self.iter))) > 1:
            raise InputError(
                f"The processes found different checkpoints in {self.work_dir}. Every machine "
                f"needs to read its {LAST}: use a shared folder, or copy the file."
            )

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        mmengine_cpu_processes.join_if_on_cpu(self.launcher)
        super().setup_env(env_cfg)

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        if self.distributed:
            self.cfg.setdefault("find_unused_parameters", not _uses_every_map(model))
        if mmengine_cpu_processes.is_on_cpu(self.launcher):
            return mmengine_cpu_processes.wrap(model, self.cfg.find_unused_parameters)
        return super().wrap_model(model_wrapper_cfg, model)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        tidy_log(logger)
        return logger

    def build_visualizer(self, visualizer: Visualizer | dict[str, Any] | None = None) -> Visualizer:
        # mmengine keeps one for each name, so a second run would log to the first one's folder.
        if isinstance(visualizer, dict):
            visualizer = dict(visualizer, name=uuid4().hex)
        return super().build_visualizer(visualizer)

    def dump_config(self) -> None:
        # mmengine would write over a config that lies in the work folder.
        source = Path(self.cfg.filename or "")
        if source.resolve() != Path(self.work_dir, source.name).resolve():
            super().dump_config()

    def resume(self, filename: str, *args: Any, **kwargs: Any) -> None:
        super().resume(filename, *args, **kwargs)
        self.message_hub.update_info("resumed_from", str(Path(filename).resolve()))

    def _init_model_weights(self) -> None:
        if self._load_from:  # it brings the backbone, so spare the download
            for backbone in _backbones(bare(self.model)).values():
                backbone.is_init = True
        super()._init_model_weights()

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = self.already_read.pop(filename, None) or read_checkpoint(filename)
        checkpoint.get("meta", {}).pop("config", None)  # mmengine would run this text to resume
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        if self._train_loop is not None and not self._resume:
            self._start_from(checkpoint, filename)
        else:
            load_every_weight(bare(self.model), checkpoint["state_dict"], filename)
            self.logger.info(f"Loaded {len(checkpoint['state_dict'])} tensors from {filename}")
        self._has_loaded = True
        return checkpoint

    def _start_from(self, checkpoint: dict[str, Any], filename: str) -> None:
        """A new run needs the backbone, and takes whatever else fits its heads and classes."""
        wanted, given = bare(self.model).state_dict(), checkpoint["state_dict"]
        for prefix, backbone in _backbones(bare(self.model)).items():
            found = find_swin(given, filename, prefix if under_prefix(given, prefix) else None)
            backbone.start_from(found, filename)
            wanted = {name: value for name, value in wanted.items() if not name.startswith(prefix)}
            given = found.others
        _require_fit(under_prefix(wanted, "backbone."), under_prefix(given, "backbone."), filename)

        fitting = {k: v for k, v in given.items() if k in wanted and v.shape == wanted[k].shape}
        classes = tuple(self.train_dataloader.dataset.metainfo.get("classes", ()))
        if class_names(checkpoint) not in (None, classes):  # as many other classes would fit
            fitting = {k: fitting[k] for k in fitting.keys() - class_weight_names(self.cfg.model)}
        _load_fitting(bare(self.model), fitting)
        report = f"Loaded {len(fitting)} tensors outside the backbone"
        left = {
            "left fresh": wanted.keys() - fitting.keys(),
            "unused": given.keys() - wanted.keys(),
        }
        for kind, names in left.items():
            if layers := sorted({name.rpartition(".")[0] or name for name in names}):
                report += f"; {kind}: {some_of(layers)}"
        self.logger.log(logging.WARNING if any(left.values()) else logging.INFO, f"{report}.")


def load_every_weight(model: nn.Module, weights: Weights, filename: str) -> None:
    """Scoring, predicting and resuming can leave none out."""
    weights = dict(weights)
    for prefix, backbone in _backbones(model).items():
        backbone.convert_in_place(weights, prefix)
    _require_fit(model.state_dict(), weights, filename)
    _load_fitting(model, weights)


def _uses_every_map(model: nn.Module) -> bool:
    """DDP waits for a gradient of every weight, and the norm of an unused map gets none."""
    neck = getattr(model, "neck", None)
    return isinstance(neck, FPN) and len(neck.lateral_convs) == neck.num_ins


def _backbones(model: nn.Module) -> dict[str, SwinBackbone]:
    """By the prefix of their weights."""
    return {f"{name}.": m for name, m in model.named_modules() if isinstance(m, SwinBackbone)}


def _load_fitting(model: nn.Module, weights: Weights) -> None:
    # A model's own dict carries version marks. Without them, some heads rename their weights.
    state = model.state_dict()
    state.update(weights)
    model.load_state_dict(state)


def _require_fit(wanted: Weights, given: Weights, filename: str) -> None:
    if mismatch := describe_mismatch(wanted, given):
        raise InputError(
            f"{filename} does not fit the model; {mismatch}. Use the config that the checkpoint "
            "was trained with."
        )
