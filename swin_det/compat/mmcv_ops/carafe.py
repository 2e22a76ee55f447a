"""CARAFE: upsampling in which each new pixel has its own kernel over the old ones around it.
Unnamed arguments are mmcv's scratch space."""

from functools import partial
from itertools import product
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from swin_det.compat.mmcv_ops.common import at_least_fp32, fill_gradients


def _reassemble(
    maps: Tensor, kernels: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> Tensor:
    """Maps [B, C, H, W] and kernels [B, groups·k², sH, sW] to [B, C, sH, sW]."""
    batch, channels, height, width = maps.shape
    padded = F.pad(maps, [kernel_size // 2] * 4).unflatten(1, (group_size, -1))
    taps = kernels.reshape(batch, group_size, 1, -1, height, scale_factor, width, scale_factor)
    output = maps.new_zeros(())
    for tap, (y, x) in enumerate(product(range(kernel_size), repeat=2)):
        neighbours = padded[..., y : y + height, None, x : x + width, None]
        output = output.addcmul(neighbours, taps[:, :, :, tap])
    return output.reshape(batch, channels, *kernels.shape[2:])


def carafe_naive_forward(maps: Tensor, kernels: Tensor, output: Tensor, **options: Any) -> None:
    output.copy_(_reassemble(at_least_fp32(maps), at_least_fp32(kernels), **options))


def carafe_naive_backward(*tensors: Tensor, **options: Any) -> None:
    grad, maps, kernels, *_, grad_maps, grad_kernels = tensors
    reassemble = partial(_reassemble, **options)
    fill_gradients(reassemble, (maps, kernels), grad, (grad_maps, grad_kernels))


def carafe_forward(*tensors: Tensor, **options: Any) -> None:
    maps, kernels, maps_for_backward, *_, output = tensors
    maps_for_backward.copy_(maps)
    carafe_naive_forward(maps, kernels, output, **options)


carafe_backward = carafe_naive_backward
