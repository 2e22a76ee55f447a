"""AdamW, with Muon's update for convolution kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from mmdet.registry import OPTIMIZERS

_MIN_CHANNELS = 4  # leaves out the layer that reads the image, and depthwise kernels
_UPDATE_RMS = 0.4  # as a multiple of the learning rate; half or twice as much did as well
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)  # of Jordan et al.'s Newton-Schulz iteration
_ITERATIONS = 5
_ADAMW_OPTIONS = ("lr", "weight_decay", "eps", "amsgrad", "maximize", "foreach", "fused")


def orthogonalized(matrix: Tensor) -> Tensor:
    """Return the matrix with its singular vectors kept, and its singular values moved near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    # The iteration runs on the small Gram matrix, so the wide one is multiplied only twice.
    gram = matrix @ matrix.T
    product = identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    constant, linear, square = _POLYNOMIAL
    for _ in range(_ITERATIONS):
        factor = constant * identity + linear * gram + square * (gram @ gram)
        product, gram = factor @ product, factor @ gram @ factor
    return product @ matrix


def _is_kernel(weight: Tensor) -> bool:
    """Return whether it is a hidden convolution's. The layers that give outputs are 1x1."""
    if weight.ndim != 4:
        return False
    return min(weight.shape[:2]) >= _MIN_CHANNELS and weight.shape[2:].numel() > 1


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.AdamW):
    """AdamW, except that a kernel larger than 1x1 moves along its orthogonalised momentum.

    That is Muon (Jordan et al., 2024), with which new heads learn in far fewer steps. torch's own
    takes only matrices, and computes in bf16, which most CPUs lack. The arguments are AdamW's.
    """

    def __init__(self, params: Any, *args: Any, **options: Any) -> None:
        super().__init__(params, *args, **options)
        self._step_supports_amp_scaling = False  # so that a loss scaler unscales the gradients

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        # AdamW's own `step` is not called, as it would run the step's hooks a second time.
        with torch.no_grad():
            for group in self.param_groups:
                weights = [weight for weight in group["params"] if weight.grad is not None]
                for kernel in filter(_is_kernel, weights):
                    self._step_by_muon(kernel, group)
                if others := [weight for weight in weights if not _is_kernel(weight)]:
                    self._step_by_adamw(others, group)
        return loss

    def _step_by_muon(self, kernel: Any, group: dict[str, Any]) -> None:
        state, rate = self._state_of(kernel, group, ["exp_avg"]), float(group["lr"])
        gradient, beta = -kernel.grad if group["maximize"] else kernel.grad, group["betas"][0]
        state["step"] += 1
        state["exp_avg"].lerp_(gradient, 1 - beta)
        ahead = gradient.lerp(state["exp_avg"], beta)  # Nesterov's momentum
        # In fp64 on a GPU, where TF32 products would make the iteration diverge.
        ahead = ahead.double() if ahead.is_cuda else ahead.float()
        update = orthogonalized(ahead.flatten(1)).to(kernel.dtype)  # [out, in·h·w]
        kernel.mul_(1 - rate * group["weight_decay"])
        kernel.sub_(update.reshape_as(kernel), alpha=rate * _UPDATE_RMS * max(update.shape) ** 0.5)

    def _step_by_adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        names = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
        states = [self._state_of(weight, group, names) for weight in weights]
        adamw(
            weights,
            [weight.grad for weight in weights],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states if group["amsgrad"]],
            [state["step"] for state in states],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in _ADAMW_OPTIONS},
        )

    def _state_of(self, weight: Tensor, group: dict[str, Any], names: list[str]) -> Any:
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros((), device=weight.device if group["fused"] else "cpu")
            state.update({name: torch.zeros_like(weight) for name in names})
        return state
