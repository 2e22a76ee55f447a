"""Put our deformable attention in place of mmcv's, on every device and beside a compiled mmcv."""

from collections.abc import Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from swin_det.ops.deformable import deformable_attention


def replace_mmcvs(module: Any) -> None:
    """`module` is `mmcv.ops.multi_scale_deform_attn`. mmcv's functions stay as `__wrapped__`."""
    in_torch = module.multi_scale_deformable_attn_pytorch
    compiled = module.MultiScaleDeformableAttnFunction.apply

    @wraps(in_torch)
    def attend(
        value: Tensor,
        value_spatial_shapes: Tensor | Sequence[Sequence[int]],
        sampling_locations: Tensor,
        attention_weights: Tensor,
    ) -> Tensor:
        is_recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()
        is_known_device = value.is_cpu or value.is_cuda
        if is_recorded or not is_known_device or not attention_weights.numel():
            return in_torch(value, value_spatial_shapes, sampling_locations, attention_weights)
        return deformable_attention(
            value, value_spatial_shapes, sampling_locations, attention_weights
        )

    # mmcv's layer sends CUDA tensors here. Its own function rounds the places to the values' dtype.
    @wraps(compiled)
    def attend_on_gpu(value: Tensor, sizes: Tensor, starts: Tensor, *others: Any) -> Tensor:
        locations, weights, _ = others
        return attend(value, sizes, locations, weights)

    module.multi_scale_deformable_attn_pytorch = attend
    module.MultiScaleDeformableAttnFunction.apply = staticmethod(attend_on_gpu)
