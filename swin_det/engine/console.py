"""What a run shows: a progress bar on a terminal, and plain lines elsewhere."""

import logging
import re
import sys
import time
from functools import partial
from io import TextIOWrapper
from math import inf
from typing import Any

import torch
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor
from tqdm import tqdm

from swin_det.evaluation.tables import headlines
from swin_det.log import progress_bar

# How mmengine's long or routine records begin. They go to the log file alone.
_FILE_ONLY = (
    "\n------",
    "Config:",
    "Hooks will be executed",
    "paramwise_options",
    "Distributed training is not used",
    '"FileClient" will be deprecated',
    '"HardDiskBackend" is the alias',
    "Exp name:",
    "Advance dataloader",
    "Please make sure that the mlflow server is running",  # said of a local store too
    "Resumed iteration number is not divisible",  # ours count within the epoch
)
_PROGRESS = ("Epoch(", "Iter(")
_LOSSES_IN_MEAN = 20
_SECONDS_BETWEEN_READINGS = 1  # of the loss; each makes the host wait for a GPU


def has_terminal() -> bool:
    return sys.stderr.isatty() and is_main_process()


def tidy_log(logger: logging.Logger) -> None:
    for handler in logger.handlers:
        if type(handler) is logging.StreamHandler:
            handler.addFilter(_is_for_console)
            if has_terminal():
                handler.setStream(_AboveBars())
        elif isinstance(handler, logging.FileHandler) and isinstance(handler.stream, TextIOWrapper):
            # mmengine opens it in the locale's encoding, which may lack the script of a name.
            handler.stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def _is_for_console(record: logging.LogRecord) -> bool:
    text = str(record.msg)
    if text.startswith(_PROGRESS):  # the scores get a line of their own
        return not (has_terminal() or "_mAP: " in text)
    return not (text.startswith(_FILE_ONLY) or text.endswith("requires_grad=False"))


def _add_total(epochs: int, record: logging.LogRecord) -> bool:
    """mmengine gives the step out of the epoch's, but not the epoch out of the run's."""
    if isinstance(record.msg, str):
        record.msg = re.sub(r"^(Epoch\(train\) +\[\d+)\]", rf"\1/{epochs}]", record.msg)
    return True


class _AboveBars:
    def write(self, text: str) -> None:
        tqdm.write(text, sys.stdout, end="")

    def flush(self) -> None:
        sys.stdout.flush()


class ProgressHook(Hook):
    priority = "LOW"

    def __init__(self) -> None:
        self._bars: list[tqdm] = []  # training's, and that of a validation within it
        self._losses: list[Tensor] = []  # the latest few
        self._read_at = -inf

    def _open(self, total: int, unit: str, **options: Any) -> None:
        self._bars.append(progress_bar(total, unit, is_main_process(), **options))

    def close(self) -> None:
        while self._bars:
            self._bars.pop().close()

    def before_train(self, runner: Runner) -> None:
        runner.logger.addFilter(partial(_add_total, runner.max_epochs))
        self._open(runner.max_iters, "step", initial=runner.iter, smoothing=0)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        bar = self._bars[-1]
        if bar.disable:
            return
        self._losses = [*self._losses[-_LOSSES_IN_MEAN + 1 :], outputs["loss"].detach()]
        if time.monotonic() - self._read_at > _SECONDS_BETWEEN_READINGS:
            bar.set_postfix(loss=f"{torch.stack(self._losses).nanmean():.3f}", refresh=False)
            self._read_at = time.monotonic()
        bar.set_description(f"epoch {runner.epoch + 1}/{runner.max_epochs}", refresh=False)
        bar.update()

    def after_train(self, runner: Runner) -> None:
        self.close()

    def before_val_epoch(self, runner: Runner) -> None:
        self._open(len(runner.val_dataloader), "batch", desc="validating", leave=False)

    def before_test_epoch(self, runner: Runner) -> None:
        self._open(len(runner.test_dataloader), "batch", desc="testing")

    def after_val_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self._bars[-1].update()

    after_test_iter = after_val_iter

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        self._bars.pop().close()
        for name, scores in headlines(metrics or {}):
            runner.logger.info(f"Validation{name} after step {runner.iter}: {scores}")

    def after_test_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        self.close()
