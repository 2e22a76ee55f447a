"""Layers that recompute the batch norm and ReLU before them, and so need not store those."""

from typing import Any

import torch
from torch import Tensor, nn

from swin_det.ops import matmul, winograd
from swin_det.ops.first_order import first_order_only


def norm_relu_layer(maps: Tensor, norm: Any, layer: nn.Conv2d | nn.Linear) -> Tensor:
    """`layer(relu(norm(maps)))` for a batch norm in training, and channels-last fp32 maps on a CPU.
    The layer is a 3x3 convolution that keeps the size, or a linear one over the flattened maps."""
    norm.num_batches_tracked.add_(1)
    return _NormReluLayer.apply(maps, layer.weight, layer.bias, norm.weight, norm.bias, norm)


class _NormReluLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        maps: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gain: Tensor,
        offset: Tensor,
        norm: Any,
    ) -> Tensor:
        ctx.save_for_backward(maps, weight, gain, offset)
        ctx.eps, running = norm.eps, (norm.running_mean, norm.running_var)
        normed = torch.native_batch_norm(
            maps, gain, offset, *running, True, norm.momentum, norm.eps
        )
        if weight.ndim == 2:
            return matmul.linear(normed[0].relu_().flatten(1), weight, bias)
        return winograd.convolve(normed[0].relu_(), weight, bias)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        maps, weight, gain, offset = ctx.saved_tensors
        inputs, *statistics = torch.native_batch_norm(
            maps, gain, offset, None, None, True, 0, ctx.eps
        )
        inputs.relu_()
        gradients = _linear_gradients if weight.ndim == 2 else winograd.gradients
        grad_inputs, *grad_layer = gradients(
            grad, inputs, weight, (True, *ctx.needs_input_grad[1:3])
        )
        torch.ops.aten.threshold_backward(grad_inputs, inputs, 0, grad_input=grad_inputs)
        del inputs
        wanted = [ctx.needs_input_grad[position] for position in (0, 3, 4)]
        grad_maps, *grad_norm = torch.ops.aten.native_batch_norm_backward(
            grad_inputs, maps, gain, None, None, *statistics, True, ctx.eps, wanted
        )
        return grad_maps, *grad_layer, *grad_norm, None


def _linear_gradients(
    grad: Tensor, maps: Tensor, weight: Tensor, wanted: Any
) -> tuple[Tensor | None, ...]:
    grad_maps = matmul.linear(grad, weight.t()).view(maps.shape)
    return (
        grad_maps.contiguous(memory_format=torch.channels_last),
        matmul.weight_gradient(grad, maps.flatten(1)) if wanted[1] else None,
        grad.sum(0) if wanted[2] else None,
    )
