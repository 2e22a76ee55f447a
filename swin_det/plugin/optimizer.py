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


def orthogonalized(matrices: Tensor) -> Tensor:
    """Return matrices [N, rows, columns] with their singular values moved near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    matrices = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)
    # The iteration runs on the small Gram matrices, so the wide ones are multiplied only twice.
    gram = matrices @ matrices.mT
    product = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device).expand_as(gram)
    constant, linear, square = _POLYNOMIAL
    for _ in range(_ITERATIONS):
        factor = torch.baddbmm(gram, gram, gram, beta=linear, alpha=square)
        factor.diagonal(dim1=1, dim2=2).add_(constant)
        product, gram = factor @ product, factor @ gram @ factor
    return product @ matrices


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

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        # AdamW's own `step` is not called, as it would run the step's hooks a second time.
        with torch.no_grad():
            for group in self.param_groups:
                weights = [weight for weight in group["params"] if weight.grad is not None]
                by_shape: dict[torch.Size, list[Tensor]] = {}
                for kernel in filter(_is_kernel, weights):
                    by_shape.setdefault(kernel.shape, []).append(kernel)
                for kernels in by_shape.values():
                    self._step_by_muon(kernels, group)
                if others := [weight for weight in weights if not _is_kernel(weight)]:
                    self._step_by_adamw(others, group)
        return loss

    def _from_loss_scaler(self) -> dict[str, Any]:
        """Return the two tensors by which a fused optimizer is told to unscale, and to skip."""
        return {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}

    def _step_by_muon(self, kernels: list[Any], group: dict[str, Any]) -> None:
        """Update kernels of one shape together."""
        states = [self._state_of(kernel, group, ["exp_avg"]) for kernel in kernels]
        momenta, steps = ([state[name] for state in states] for name in ("exp_avg", "step"))
        rate, beta, scaler = float(group["lr"]), group["betas"][0], self._from_loss_scaler()
        gradients = torch.stack([kernel.grad for kernel in kernels])  # [N, out, in, h, w]
        if scaler["grad_scale"] is not None:
            gradients /= scaler["grad_scale"]
        if group["maximize"]:
            gradients.neg_()
        before = torch.stack([*kernels, *momenta])
        weights, momentum = before.chunk(2)
        momentum = momentum.lerp(gradients, 1 - beta)
        ahead = gradients.lerp(momentum, beta).flatten(2)  # Nesterov's momentum
        # In fp64 on a GPU, where TF32 products would make the iteration diverge.
        update = orthogonalized(ahead.double() if ahead.is_cuda else ahead.float())
        length = rate * _UPDATE_RMS * max(update.shape[1:]) ** 0.5
        weights = weights * (1 - rate * group["weight_decay"])
        after = torch.cat([weights.sub_(update.reshape_as(weights), alpha=length), momentum])
        torch._foreach_add_(steps, 1)
        if scaler["found_inf"] is not None:
            after = before.where(scaler["found_inf"] > 0, after)
            torch._foreach_sub_(steps, [scaler["found_inf"].reshape(())] * len(steps))
        torch._foreach_copy_([*kernels, *momenta], list(after))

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
            **self._from_loss_scaler(),
        )

    def _state_of(self, weight: Tensor, group: dict[str, Any], names: list[str]) -> Any:
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros((), device=weight.device if group["fused"] else "cpu")
            state.update({name: torch.zeros_like(weight) for name in names})
        return state
