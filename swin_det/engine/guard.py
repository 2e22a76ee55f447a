"""The guard against losses and gradients that are not finite."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from mmengine.dist import all_gather_object, all_reduce
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from swin_det.engine.faults import in_any_process, trial_loss
from swin_det.engine.steps import BatchedStep, StockStep
from swin_det.engine.update import loss_scaler_of
from swin_det.errors import RunError, some_of
from swin_det.plugin.loading import unwrapped

MAX_BAD_STEPS = 10  # with no good update between them
_MATCHER_MET_NAN = re.compile(r"invalid numeric entries|cost matrix is infeasible")


class _Unread(NamedTuple):
    number: int
    batch: Any
    is_update: bool
    verdict: Tensor  # whether it was bad, whether the loss scale adapted to it, and that scale


class DivergenceGuard:
    """Names the steps that were skipped, and keeps diverged weights out of the checkpoints.

    Each step is judged on the device. The verdicts of batched steps are read a few at a time.
    """

    def __init__(
        self, step: StockStep | BatchedStep, model: Any, wrapper: Any, logger: logging.Logger
    ) -> None:
        self._step, self._model, self._wrapper = step, unwrapped(model), wrapper
        self._logger, self._device = logger, next(model.parameters()).device
        self._norms = [each for each in model.modules() if isinstance(each, _BatchNorm)]
        self._unread: list[_Unread] = []
        self._bad_steps: list[tuple[int, list[str]]] = []  # the current streak, with its images
        self._good_batch: Any = None

    def run_step(self, number: int, batch: Any) -> dict[str, Tensor]:
        """Run a step, and return what is to be logged of it. Call in every process."""
        statistics, scale_before = _Statistics(self._norms), self._loss_scale()
        with _naming_divergence(number, batch):
            outputs, was_skipped = self._step(batch)
        scale = self._loss_scale()
        # A dynamic loss scale finds its level by overflowing. At 1 it has nothing left to blame.
        is_adapting = (scale >= 1) & (scale < scale_before) & was_skipped
        is_bad = (~outputs["loss"].isfinite().all() | (~is_adapting & was_skipped)).float()
        all_reduce(is_bad, "max")
        statistics.restore_if(is_bad > 0)

        verdict = torch.stack([is_bad, is_adapting.float(), scale])
        self._unread.append(_Unread(number, batch, self._wrapper.should_update(), verdict))
        could_end_run = len(self._bad_steps) + len(self._unread) >= MAX_BAD_STEPS
        if could_end_run or not self._step.defers_reading:
            self.review()
        return outputs

    def review(self) -> None:
        """Read the verdicts so far, which makes the host wait. Call in every process."""
        unread, self._unread = self._unread, []
        verdicts = torch.stack([step.verdict for step in unread]).tolist() if unread else []
        for step, (is_bad, is_adapting, scale) in zip(unread, verdicts, strict=True):
            if is_bad:
                self._note_bad_step(step)
                continue
            self._good_batch = step.batch
            if is_adapting:
                message = f"Step {step.number} overflowed in fp16 and is skipped"
                self._logger.info(f"{message}; the loss scale is now {scale:g}.")
            elif step.is_update:  # one bad batch spoils its whole update
                self._bad_steps = []

    def _note_bad_step(self, step: _Unread) -> None:
        images = [path for paths in all_gather_object(_image_paths(step.batch)) for path in paths]
        self._bad_steps.append((step.number, images))
        if len(self._bad_steps) == MAX_BAD_STEPS:
            raise _diverged(*self._bad_steps[0])
        self._logger.warning(
            f"Step {step.number} is skipped: its loss or gradient is not finite. "
            f"Images: {some_of(map(repr, images), 16)}"
        )

    def require_finite_loss(self, step: int) -> None:
        """The update that ruins a model has a finite loss itself, so try the weights on a batch
        that gave one. Call in every process."""
        self.review()
        is_finite = not self._bad_steps
        if self._good_batch is not None:
            with _naming_divergence(step + 1, self._good_batch):
                is_finite = bool(trial_loss(self._model, self._good_batch).isfinite())
        if in_any_process(not is_finite)[0]:
            raise _diverged(*(self._bad_steps or [(step, _image_paths(self._good_batch))])[0])

    def _loss_scale(self) -> Tensor:
        one, scaler = torch.ones((), device=self._device), loss_scaler_of(self._wrapper)
        return scaler.scale(one) if scaler else one


class _Statistics:
    """A copy of the running statistics of batch norms, which a bad step would spoil."""

    def __init__(self, norms: list[_BatchNorm]) -> None:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for buffer in (buffer for norm in norms for buffer in norm.buffers()):
            by_dtype.setdefault(buffer.dtype, []).append(buffer.view(-1))
        self._copies = [(buffers, torch.cat(buffers)) for buffers in by_dtype.values()]

    def restore_if(self, is_bad: Tensor) -> None:
        for buffers, earlier in self._copies:
            values = earlier.where(is_bad, torch.cat(buffers))
            torch._foreach_copy_(buffers, list(values.split([len(each) for each in buffers])))


@contextmanager
def _naming_divergence(step: int, batch: Any) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # DETR-like heads never get as far as a loss
        if not _MATCHER_MET_NAN.search(str(error)):
            raise
        raise _diverged(step, _image_paths(batch)) from error


def _diverged(step: int, images: list[str]) -> RunError:
    return RunError(
        f"The loss or gradient is not finite from step {step} on; that step had the images "
        f"{some_of(map(repr, images), 16)}. No checkpoint was overwritten since. Look at their "
        "labels, lower the learning rate (--cfg-options optim_wrapper.optimizer.lr=...), or "
        "turn mixed precision off with --no-amp."
    )


def _image_paths(batch: Any) -> list[str]:
    samples = batch.get("data_samples", ()) if isinstance(batch, dict) else ()
    return [str(sample.get("img_path")) for sample in samples]
