"""Batch norm in training, for regions of which some are padding."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from swin_det.ops.first_order import first_order_only


def masked_batch_norm(maps: Tensor, is_real: Tensor, norm: Any) -> Tensor:
    """Normalise maps [K, C, h, w] as the layer would if it saw only the real ones [K].

    The layer's running statistics are updated. Padding must get a gradient of 0, and passes on 0.
    """
    with torch.no_grad():
        # Each is one pass that widens as it sums, with no fp32 copy of the maps.
        sums = maps.sum((2, 3), dtype=torch.float32)
        squares = torch.linalg.vector_norm(maps, dim=(2, 3), dtype=torch.float32).square()
        areas = sums.new_full((len(maps), 1), maps.shape[2] * maps.shape[3])
        totals = torch.cat([areas, sums, squares], 1).where(is_real[:, None], 0.0).sum(0)
        count, totals = _summed_over_processes(totals, norm).tensor_split([1])
        mean, mean_square = (totals / count.clamp(min=1)).chunk(2)
        variance = (mean_square - mean * mean).clamp(min=0)

        momentum = norm.momentum * (count > 0)
        norm.running_mean.lerp_(mean, momentum)
        norm.running_var.lerp_(variance * count / (count - 1).clamp(min=1), momentum)
        norm.num_batches_tracked += 1
    return _Normalize.apply(maps, norm.weight, norm.bias, mean, variance, count, is_real, norm)


def _summed_over_processes(values: Tensor, norm: nn.Module) -> Tensor:
    if isinstance(norm, nn.SyncBatchNorm) and dist.is_available() and dist.is_initialized():
        dist.all_reduce(values, group=norm.process_group)
    return values


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        maps: Tensor,
        gain: Tensor,
        offset: Tensor,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        is_real: Tensor,
        norm: Any,
    ) -> Tensor:
        ctx.save_for_backward(maps, gain, mean, variance, count, is_real)
        ctx.norm = norm
        return torch.native_batch_norm(maps, gain, offset, mean, variance, False, 0.0, norm.eps)[0]

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        maps, gain, mean, variance, count, is_real = ctx.saved_tensors
        inverse = (variance + ctx.norm.eps).rsqrt()
        # First as if the statistics were constants, and then what flows back through them.
        grad_maps, grad_gain, grad_offset = torch.ops.aten.native_batch_norm_backward(
            grad, maps, gain, mean, variance, mean, inverse, False, ctx.norm.eps, [True] * 3
        )
        means = _summed_over_processes(torch.stack([grad_gain, grad_offset]), ctx.norm)
        along_maps, along_ones = means * (gain * inverse / count.clamp(min=1))
        slope = along_maps * inverse
        terms = torch.stack([along_ones - slope * mean, slope])[:, None] * is_real[:, None]
        intercepts, slopes = terms[..., None, None]  # each [K, C, 1, 1]
        grad_maps -= torch.addcmul(intercepts, maps, slopes)
        return grad_maps, grad_gain, grad_offset, None, None, None, None, None
