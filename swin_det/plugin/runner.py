"""mmengine's runner, with strict and safe loading and a quiet console."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

from mmengine.logging import MMLogger
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner
from torch import nn

from swin_det.compat import mmengine_cpu_processes
from swin_det.errors import InputError, some_of
from swin_det.plugin.backbone import SwinBackbone
from swin_det.plugin.classes import class_weight_names
from swin_det.plugin.console import ProgressHook, tidy_console
from swin_det.plugin.history import HistoryHook
from swin_det.weights.layouts import Weights, find_swin, under_prefix
from swin_det.weights.matching import describe_mismatch
from swin_det.weights.reading import class_names, read_checkpoint


class SwinDetRunner(Runner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.already_read: dict[str, dict[str, Any]] = {}  # checkpoints, by their source
        self.history, self._progress = HistoryHook(), ProgressHook()
        self.register_hook(self.history)
        self.register_hook(self._progress)

    def train(self) -> nn.Module:
        with closing(self._progress):
            return super().train()

    def test(self) -> dict[str, Any]:
        with closing(self._progress):
            return super().test()

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        mmengine_cpu_processes.join_if_on_cpu(self.launcher)
        super().setup_env(env_cfg)

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        if mmengine_cpu_processes.is_on_cpu(self.launcher):
            return mmengine_cpu_processes.wrap(model, self.cfg.get("find_unused_parameters", False))
        return super().wrap_model(model_wrapper_cfg, model)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        tidy_console(logger)
        return logger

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
            for backbone in _backbones(self._bare_model).values():
                backbone.is_init = True
        super()._init_model_weights()

    @property
    def _bare_model(self) -> nn.Module:
        return self.model.module if is_model_wrapper(self.model) else self.model

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = self.already_read.pop(filename, None) or read_checkpoint(filename)
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        if self._train_loop is not None and not self._resume:
            self._start_from(checkpoint, filename)
        else:
            self._load_whole(dict(checkpoint["state_dict"]), filename)
        self._has_loaded = True
        return checkpoint

    def _load_whole(self, given: Weights, filename: str) -> None:
        """Scoring and resuming need every weight."""
        for prefix, backbone in _backbones(self._bare_model).items():
            backbone.convert_in_place(given, prefix)
        _require_fit(self._bare_model.state_dict(), given, filename)
        _load_fitting(self._bare_model, given)
        self.logger.info(f"Loaded {len(given)} tensors from {filename}")

    def _start_from(self, checkpoint: dict[str, Any], filename: str) -> None:
        """A new run needs the backbone, and takes whatever else fits its heads and classes."""
        wanted, given = self._bare_model.state_dict(), checkpoint["state_dict"]
        for prefix, backbone in _backbones(self._bare_model).items():
            found = find_swin(given, filename, prefix if under_prefix(given, prefix) else None)
            backbone.start_from(found, filename)
            wanted = {name: value for name, value in wanted.items() if not name.startswith(prefix)}
            given = found.others
        _require_fit(under_prefix(wanted, "backbone."), under_prefix(given, "backbone."), filename)

        fitting = {k: v for k, v in given.items() if k in wanted and v.shape == wanted[k].shape}
        classes = tuple(self.train_dataloader.dataset.metainfo.get("classes", ()))
        if class_names(checkpoint) not in (None, classes):  # as many other classes would fit
            fitting = {k: fitting[k] for k in fitting.keys() - class_weight_names(self.cfg.model)}
        _load_fitting(self._bare_model, fitting)
        report = f"Loaded {len(fitting)} tensors outside the backbone"
        left = {
            "left fresh": wanted.keys() - fitting.keys(),
            "unused": given.keys() - wanted.keys(),
        }
        for kind, names in left.items():
            if layers := sorted({name.rpartition(".")[0] or name for name in names}):
                report += f"; {kind}: {some_of(layers)}"
        self.logger.log(logging.WARNING if any(left.values()) else logging.INFO, f"{report}.")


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
