"""The batched step's update of the weights, in which the host reads no value."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.dist import all_reduce, get_world_size
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from torch import Tensor

from swin_det.ops.windows import pad_amount
from swin_det.plugin.amp import OUR_WRAPPERS

_ALIGNMENT = 32  # in values, so that fused kernels read each gradient in wide loads


def wrapper_obstacle(wrapper: Any) -> str | None:
    """Return its name, if `Update` cannot do what this optimizer wrapper does."""
    is_known = type(wrapper) in (OptimWrapper, AmpOptimWrapper, *OUR_WRAPPERS)
    return None if is_known else f"optim_wrapper ({type(wrapper).__name__})"


def loss_scaler_of(wrapper: Any) -> Any:
    scaler = getattr(wrapper, "loss_scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


class Update:
    """Sums gradients in one lasting buffer, and applies them as mmengine's wrapper would.

    Attributes:
        weights: Those that the optimizer trains.
        sums: The buffer.
        factor: What the next loss is to be multiplied by, for accumulation and a loss scale.
    """

    def __init__(self, wrapper: Any, device: torch.device) -> None:
        self._wrapper, self._scaler = wrapper, loss_scaler_of(wrapper)
        self.weights: list[Tensor] = []
        self.sums, self.factor = torch.zeros(0, device=device), torch.ones((), device=device)
        self._views: dict[Tensor, Tensor] = {}
        self._used: set[Tensor] = set()  # the others get no gradient, and so no weight decay

    def prepare(self) -> bool:
        """Get ready for a batch. Return whether the weights are others than for the last one."""
        self.factor.fill_(self._wrapper.scale_loss(1.0))
        if self._scaler:
            self.factor.copy_(self._scaler.scale(self.factor))
        groups = self._wrapper.optimizer.param_groups
        weights = [weight for group in groups for weight in group["params"] if weight.requires_grad]
        if list(map(id, weights)) == list(map(id, self.weights)):
            return False
        self._make_room(weights)
        return True

    def _make_room(self, weights: list[Tensor]) -> None:
        lengths = [weight.numel() + pad_amount(weight.numel(), _ALIGNMENT) for weight in weights]
        self.weights, self.sums, earlier = weights, self.sums.new_zeros(sum(lengths)), self._views
        self._views = {
            weight: part.as_strided(weight.shape, weight.stride())
            for weight, part in zip(weights, self.sums.split(lengths), strict=True)
        }
        self._used &= self._views.keys()
        for weight in self._used:  # a hook may freeze or thaw weights in mid-accumulation
            self._views[weight].copy_(earlier[weight])

    def add(self, loss: Tensor, leaves: Sequence[Tensor]) -> None:
        """Add the loss's gradients. The leaves are the weights, or stand in for them."""
        grads = torch.autograd.grad(loss * self.factor, list(leaves), allow_unused=True)
        found = {w: grad for w, grad in zip(self.weights, grads, strict=True) if grad is not None}
        self._used.update(found)
        # One gradient in another layout would cost a kernel for each of them.
        alike = [
            grad if grad.stride() == w.stride() else torch.empty_like(w).copy_(grad)
            for w, grad in found.items()
        ]
        torch._foreach_add_([self._views[weight] for weight in found], alike)
        self.sums[0].add_(loss.detach() * 0)  # a loss that is not finite spoils the whole update

    def finish(self) -> Tensor | bool:
        """Count the batch, and update the weights if that is due. Return whether an update was
        skipped, as it was not finite."""
        wrapper = self._wrapper
        wrapper._inner_count += 1
        if not wrapper.should_update():
            return False
        if get_world_size() > 1:
            all_reduce(self.sums.div_(get_world_size()))
        weights = [weight for weight in self.weights if weight in self._used]
        for weight in weights:
            weight.grad = self._views[weight]
        if self._scaler:
            self._scaler.unscale_(wrapper.optimizer)
        is_spoilt = ~self.sums.norm().isfinite()
        if wrapper.clip_grad_kwargs:
            norm = wrapper.clip_func(weights, **wrapper.clip_grad_kwargs)
            if norm is not None:
                wrapper.message_hub.update_scalar(f"train/{wrapper.grad_name}", norm)
        _step_unless(is_spoilt, wrapper.optimizer)
        if self._scaler:
            self._scaler.update(wrapper._scale_update_param)
        for weight in weights:
            weight.grad = None
        self.sums.zero_()
        return is_spoilt


def skips_on_device(optimizer: Any) -> bool:
    """Return whether it can skip an update by a flag that stays on the device.

    Fused SGD reads that flag too, but a first update that it skips leaves its momentum unset.
    """
    is_adam = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
    return is_adam and all(group["fused"] for group in optimizer.param_groups)


def _step_unless(is_spoilt: Tensor, optimizer: Any) -> None:
    if not skips_on_device(optimizer):
        if not is_spoilt:
            optimizer.step()
        return
    optimizer.found_inf, optimizer.grad_scale = is_spoilt.float(), None  # as a loss scaler does
    try:
        optimizer.step()
    finally:
        del optimizer.found_inf, optimizer.grad_scale
