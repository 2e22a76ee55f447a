"""mmengine's runner, with strict and safe loading and a quiet console."""

import logging
from pathlib import Path
from typing import Any

from mmengine.logging import MMLogger
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner
from torch import nn

from swin_det.compat import mmengine_cpu_processes
from swin_det.errors import InputError
from swin_det.plugin.backbone import SwinBackbone
from swin_det.weights.layouts import under_prefix
from swin_det.weights.matching import describe_mismatch
from swin_det.weights.sources import read_checkpoint

# How mmengine's long records begin. They go to the log file alone.
_FILE_ONLY = (
    "\n------",
    "Config:",
    "Hooks will be executed",
    "paramwise_options",
    "Distributed training is not used",
    '"FileClient" will be deprecated',
    '"HardDiskBackend" is the alias',
)


class SwinDetRunner(Runner):
    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        mmengine_cpu_processes.join_if_on_cpu(self.launcher)
        super().setup_env(env_cfg)

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        if mmengine_cpu_processes.is_on_cpu(self.launcher):
            return mmengine_cpu_processes.wrap(model, self.cfg.get("find_unused_parameters", False))
        return super().wrap_model(model_wrapper_cfg, model)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        for handler in logger.handlers:
            if not isinstance(handler, logging.FileHandler):
                handler.addFilter(lambda record: not str(record.msg).startswith(_FILE_ONLY))
        return logger

    def dump_config(self) -> None:
        # mmengine would write over a config that lies in the work folder.
        source = Path(self.cfg.filename or "")
        if source.resolve() != Path(self.work_dir, source.name).resolve():
            super().dump_config()

    def resume(self, filename: str, *args: Any, **kwargs: Any) -> None:
        super().resume(filename, *args, **kwargs)
        self.message_hub.update_info("resumed_from", str(Path(filename).resolve()))

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Scoring and resuming need every weight. A new run needs the backbone's, and reports
        the rest, since heads for other classes cannot fit."""
        checkpoint = read_checkpoint(filename)
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        model = self.model.module if is_model_wrapper(self.model) else self.model
        wanted, given = model.state_dict(), dict(checkpoint["state_dict"])
        for name, module in model.named_modules():
            if isinstance(module, SwinBackbone):
                module.convert_in_place(given, f"{name}.")

        is_new_run = self._train_loop is not None and not self._resume
        required = "backbone." if is_new_run else ""
        if mismatch := describe_mismatch(
            under_prefix(wanted, required), under_prefix(given, required)
        ):
            raise InputError(
                f"{filename} does not fit the model's {required.rstrip('.') or 'weights'}; "
                f"{mismatch}. Use the config that the checkpoint was trained with."
            )
        if mismatch := describe_mismatch(wanted, given):
            self.logger.warning(f"Not all of {filename} fits, and those start fresh; {mismatch}.")
        fitting = {k: v for k, v in given.items() if k in wanted and v.shape == wanted[k].shape}
        model.load_state_dict(fitting, strict=False)
        self._has_loaded = True
        self.logger.info(f"Loaded {len(fitting)} tensors from {filename}")
        return checkpoint
