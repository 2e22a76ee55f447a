"""A training step, from a batch to the update: by mmdet's heads, or batched."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from mmengine.dist import all_gather_object
from mmengine.model import MMDistributedDataParallel
from torch import Tensor, nn
from torch.optim import Optimizer

from swin_det.batched.detector import batched_losses
from swin_det.batched.graphs import TrainingGraphs
from swin_det.batched.packing import PACKED, PackedBatch, Packer
from swin_det.batched.settings import settings_of
from swin_det.batched.support import (
    describe_graph_obstacle,
    describe_obstacle,
    graph_obstacle,
    obstacle,
)
from swin_det.engine.update import Update, loss_scaler_of, skips_on_device, wrapper_obstacle
from swin_det.ops import kernels
from swin_det.plugin.amp import autocast_dtype, autocast_in
from swin_det.plugin.loading import unwrapped

# What is logged of a step, and whether its update was skipped for not being finite
Result = tuple[dict[str, Tensor], Tensor | bool]
# Each change to the model means new graphs. So many in so few steps cost more than graphs save.
_CHANGES_IN_A_ROW, _STEPS_TO_REPAY_CAPTURES = 4, 100


class StockStep:
    """The model's own `train_step`. Its host waits for the device many times anyway."""

    defers_reading = False

    def __init__(self, model: Any, wrapper: Any) -> None:
        self._model, self._wrapper = model, wrapper
        self._has_updated = self._has_withheld = False
        if optimizer := getattr(wrapper, "optimizer", None):
            optimizer.register_step_pre_hook(self._withhold_bad_gradients)

    def __call__(self, batch: Any) -> Result:
        self._has_updated = self._has_withheld = False
        outputs = self._model.train_step(batch, optim_wrapper=self._wrapper)
        is_scaled = loss_scaler_of(self._wrapper) and self._wrapper.should_update()
        return outputs, self._has_withheld or bool(is_scaled and not self._has_updated)

    def _withhold_bad_gradients(self, optimizer: Optimizer, *_: Any) -> None:
        """An optimizer skips weights that have no gradient."""
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
        norm = torch.nn.utils.get_total_norm([g for g in gradients if g is not None])
        self._has_updated = bool(norm.isfinite())
        # With a loss scale, a fused optimizer is called to skip an overflow by itself.
        if not self._has_updated and not hasattr(optimizer, "found_inf"):
            optimizer.zero_grad(set_to_none=True)
            self._has_withheld = True

    def require_working_device(self) -> None:
        """It uses no graphs, so a fault of the device is not theirs."""


class BatchedStep:
    """The fixed-shape step, in CUDA graphs if they are wanted and can serve.

    A hook may change the model at any time. Graphs are then captured anew, and mmdet's heads
    compute the losses of any model or batch that the batched ones cannot.
    """

    defers_reading = True

    def __init__(
        self, model: Any, wrapper: Any, wants_graphs: bool, logger: logging.Logger
    ) -> None:
        self._model, self._wrapper, self._logger = unwrapped(model), wrapper, logger
        self._device = _device_of(model)
        self._update, self._scope = Update(wrapper, self._device), _Scope(self._model)
        self._graphs = TrainingGraphs(self._device, logger) if wants_graphs else None
        self._settings: list[object] = []
        self._obstacle: str | None = None
        self._graph_obstacle: str | None = None
        self._names: list[str] = []  # of the values that `_add_gradients` returns
        self._buffers: list[Tensor] = []
        self._told: set[str] = set()
        self._steps = 0
        self._changed_at: deque[int] = deque(maxlen=_CHANGES_IN_A_ROW)
        if not skips_on_device(wrapper.optimizer):
            name = type(wrapper.optimizer).__name__
            logger.info(f"The host waits once at each update, as {name} is no fused AdamW.")

    def __call__(self, batch: Any) -> Result:
        self._steps += 1
        has_other_weights = self._update.prepare()
        if has_other_weights or settings_of(self._model) != self._settings:
            self._take_in_changes()
        cause = self._obstacle
        if cause is None and PACKED not in batch:
            cause = Packer.of(self._model).obstacle(batch)
        outputs = self._batched(batch) if cause is None else self._by_mmdet(batch, cause)
        return outputs, self._update.finish()

    def require_working_device(self) -> None:
        if self._graphs:
            self._graphs.require_working_device()

    def _take_in_changes(self) -> None:
        self._settings, self._obstacle = settings_of(self._model), obstacle(self._model)
        self._buffers = list(self._model.buffers())
        if not self._graphs:
            return
        was_in_use = self._graph_obstacle is None
        self._changed_at.append(self._steps)
        self._graph_obstacle = self._obstacle or graph_obstacle(self._model, self._device)
        is_full = len(self._changed_at) == self._changed_at.maxlen
        if is_full and self._steps - self._changed_at[0] < _STEPS_TO_REPAY_CAPTURES:
            self._graph_obstacle = "a hook that keeps changing the model"
        if was_in_use:
            self._graphs.forget()

    def _batched(self, batch: Any) -> dict[str, Tensor]:
        packed = batch[PACKED] if PACKED in batch else Packer.of(self._model).pack(batch)
        if self._device.type == "cuda":
            packed = packed.pinned()  # which the loader has usually done
        values = None
        if not self._graphs:
            self._tell(logging.INFO, "Execution: the batched step.")
        elif self._graph_obstacle:
            self._tell(logging.INFO, describe_graph_obstacle(self._graph_obstacle))
        else:
            self._tell(logging.INFO, "Execution: the batched step, in CUDA graphs.")
            state = [self._update.sums, *self._buffers]
            values = self._graphs.run(self._add_gradients, packed, state)
        if values is None:
            values = self._add_gradients(packed.to(self._device))
        return dict(zip(self._names, values, strict=True))

    def _add_gradients(self, batch: PackedBatch) -> Tensor:
        """Add the batch's gradients to the sums, and return the values to log."""
        # Through new aliases of the weights. A weight's own autograd node belongs to the stream
        # that first used it, and if DDP or a hook keeps that node alive, no capture succeeds.
        names = {id(weight): name for name, weight in self._scope.named_parameters()}
        aliases = {names[id(w)]: w.detach().requires_grad_() for w in self._update.weights}

        def work() -> Tensor:
            with autocast_in(autocast_dtype(self._wrapper), self._device):
                loss, outputs = self._model.parse_losses(batched_losses(self._model, batch))
            self._update.add(loss, list(aliases.values()))
            self._names = list(outputs)
            return torch.stack(list(outputs.values())).detach()

        return torch.func.functional_call(self._scope, aliases, (work,))

    def _by_mmdet(self, batch: Any, cause: str) -> dict[str, Tensor]:
        self._tell(logging.WARNING, describe_obstacle(cause))
        model = self._model
        with self._wrapper.optim_context(model):
            losses = model(**model.data_preprocessor(batch, True), mode="loss")
        loss, outputs = model.parse_losses(losses)
        self._update.add(loss, self._update.weights)
        return outputs

    def _tell(self, level: int, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self._logger.log(level, message)


class _Scope(nn.Module):
    """Lets `functional_call` hold its stand-ins through a whole function, backward pass and all."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


def make_step(
    model: Any, wrapper: Any, execution: str, logger: logging.Logger
) -> StockStep | BatchedStep:
    """Return the step that `--execution` names, if the model allows it. Call in every process."""
    if execution == "stock":
        return StockStep(model, wrapper)
    cause = obstacle(unwrapped(model)) or wrapper_obstacle(wrapper)
    if model is not unwrapped(model) and type(model) is not MMDistributedDataParallel:
        cause = cause or f"model_wrapper_cfg ({type(model).__name__})"
    if execution == "auto" and (reason := kernels.unavailable_reason(_device_of(model))):
        cause = cause or f"this device ({reason})"
    # A hook may be on the first process's model alone, and all must average gradients alike.
    if cause := next(filter(None, all_gather_object(cause)), None):
        logger.log(
            logging.INFO if execution == "auto" else logging.WARNING, describe_obstacle(cause)
        )
        return StockStep(model, wrapper)
    return BatchedStep(model, wrapper, execution != "batched", logger)


def _device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device
