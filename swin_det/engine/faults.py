"""Faults in a run: losses that are not finite, lack of memory, and corrupt images."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.dist import all_gather_object, all_reduce
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from swin_det.data.media.images import ImageError
from swin_det.errors import InputError, RunError, some_of
from swin_det.plugin.loading import unwrapped

MAX_BAD_STEPS = 10  # with no good update between them
_OUT_OF_MEMORY = re.compile(r"(out of|can't allocate|not enough|Insufficient) memory|bad_alloc")
_MATCHER_MET_NAN = re.compile(r"invalid numeric entries|cost matrix is infeasible")
TRAINING_REMEDY = (
    "Try --cfg-options model.backbone.with_cp=True, --amp, a smaller --image-size, or a smaller "
    "--batch-size with --accumulate."
)
PREDICTING_REMEDY = "Try a smaller --batch-size or --image-size."


@contextmanager
def explaining_faults(memory_remedy: str) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        # From a data worker, the message comes at the end of that worker's traceback.
        raise ImageError(str(error).rpartition("ImageError: ")[2].strip()) from error
    except Exception as error:
        is_memory_error = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if is_memory_error or _OUT_OF_MEMORY.search(str(error)):
            raise RunError(f"Out of memory. {memory_remedy}") from error
        if "selected index k out of range" in str(error):
            raise InputError(
                "An image has fewer places in its feature maps than the model has queries. Use a "
                "larger --image-size, or a model with a lower num_queries."
            ) from error
        if re.search(r"DataLoader worker .*(Killed|Bus error)", str(error)):
            raise RunError(
                "A data worker was killed, most likely for lack of memory or of shared memory. "
                "Try --cfg-options train_dataloader.num_workers=1, or Docker's --shm-size."
            ) from error
        raise


def in_any_process(*flags: int) -> list[int]:
    """Return the largest of each flag among the processes, which must all ask."""
    values = torch.tensor(flags)
    all_reduce(values, "max")
    return values.tolist()


class DivergenceGuard:
    """Skips a step that is not finite, and keeps diverged weights out of the checkpoints."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._model = unwrapped(runner.model)
        self._bad_steps: list[tuple[int, list[str]]] = []  # the current streak, with its images
        self._good_batch: Any = None
        self._statistics: list[tuple[Tensor, Tensor]] = []
        self._is_finite, self._has_updated = True, False
        self._scale_before: float | None = None
        if optimizer := getattr(runner.optim_wrapper, "optimizer", None):
            optimizer.register_step_pre_hook(self._withhold_bad_gradients)

    @contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        self._is_finite, self._has_updated, self._scale_before = True, False, self._loss_scale()
        self._statistics = _batch_norm_statistics(self._model)
        try:
            yield
        except ValueError as error:  # DETR-like heads never get as far as a loss
            if not _MATCHER_MET_NAN.search(str(error)):
                raise
            raise _diverged(self._runner.iter + 1, _image_paths(batch)) from error

    def judge(self, batch: Any, loss: Tensor) -> None:
        """Call in every process, after the step's update and before any hook saves."""
        is_update, scale = self._runner.optim_wrapper.should_update(), self._loss_scale()
        overflowed = is_update and scale is not None and not self._has_updated
        # A dynamic loss scale finds its level by overflowing. At 1 it has nothing left to blame.
        is_adapting = overflowed and 1 <= (scale or 0) < (self._scale_before or 0)
        is_finite = self._is_finite and bool(loss.isfinite()) and overflowed == is_adapting
        if not in_any_process(not is_finite)[0]:
            self._good_batch = batch
            if is_adapting:
                message = f"Step {self._runner.iter + 1} overflowed in fp16 and is skipped"
                self._runner.logger.info(f"{message}; the loss scale is now {scale:g}.")
            elif is_update:  # one bad batch spoils its whole update
                self._bad_steps = []
            return
        _restore(self._statistics)
        step = self._runner.iter + 1
        images = [path for paths in all_gather_object(_image_paths(batch)) for path in paths]
        self._bad_steps.append((step, images))
        if len(self._bad_steps) == MAX_BAD_STEPS:
            raise _diverged(*self._bad_steps[0])
        self._runner.logger.warning(
            f"Step {step} is skipped: its loss or gradient is not finite. "
            f"Images: {some_of(map(repr, images), 16)}"
        )

    def require_finite_loss(self, step: int) -> None:
        """The update that ruins a model has a finite loss itself, so try the weights on a batch
        that gave one. Call in every process."""
        is_finite = not self._bad_steps
        if self._good_batch is not None:
            with self.watching(self._good_batch):
                is_finite = bool(trial_loss(self._model, self._good_batch).isfinite())
        if in_any_process(not is_finite)[0]:
            raise _diverged(*(self._bad_steps or [(step, _image_paths(self._good_batch))])[0])

    def _withhold_bad_gradients(self, optimizer: Optimizer, *_: Any) -> None:
        """An optimizer skips weights that have no gradient."""
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
        norm = torch.nn.utils.get_total_norm([g for g in gradients if g is not None])
        self._has_updated = bool(norm.isfinite())
        # With a loss scale, a fused optimizer is called to skip an overflow by itself.
        if not self._has_updated and not hasattr(optimizer, "found_inf"):
            optimizer.zero_grad(set_to_none=True)
            self._is_finite = False

    def _loss_scale(self) -> float | None:
        scaler = getattr(self._runner.optim_wrapper, "loss_scaler", None)
        return scaler.get_scale() if scaler is not None and scaler.is_enabled() else None


@torch.no_grad()
def trial_loss(model: Any, batch: Any) -> Tensor:
    """Compute a batch's loss, and leave the model as it was."""
    buffers, was_training = [(each, each.clone()) for each in model.buffers()], model.training
    model.train()  # a distilling detector's returns nothing
    losses = model(**model.data_preprocessor(batch, True), mode="loss")
    _restore(buffers)
    model.train(was_training)
    return model.parse_losses(losses)[0]


def _batch_norm_statistics(model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    norms = (module for module in model.modules() if isinstance(module, _BatchNorm))
    return [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]


def _diverged(step: int, images: list[str]) -> RunError:
    return RunError(
        f"The loss or gradient is not finite from step {step} on; that step had the images "
        f"{some_of(map(repr, images), 16)}. No checkpoint was overwritten since. Look at their "
        "labels, lower the learning rate (--cfg-options optim_wrapper.optimizer.lr=...), or "
        "leave out --amp."
    )


def _restore(statistics: list[tuple[Tensor, Tensor]]) -> None:
    for buffer, value in statistics:
        buffer.copy_(value)


def _image_paths(batch: Any) -> list[str]:
    samples = batch.get("data_samples", ()) if isinstance(batch, dict) else ()
    return [str(sample.get("img_path")) for sample in samples]
