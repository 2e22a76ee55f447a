"""Put our deformable attention in place of the torch version that mmcv's layer falls back on.

The layer calls a compiled mmcv's CUDA kernel itself, so that kernel keeps precedence.
"""

from collections.abc import Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from swin_det.ops.deformable import deformable_attention


def replace_torch_version(module: Any) -> None:
    """`module` is `mmcv.ops.multi_scale_deform_attn`. mmcv's function stays as `__wrapped__`."""
    mmcvs = module.multi_scale_deformable_attn_pytorch

    @wraps(mmcvs)
    def attend(
        value: Tensor,
        value_spatial_shapes: Tensor | Sequence[Sequence[int]],
        sampling_locations: Tensor,
        attention_weights: Tensor,
    ) -> Tensor:
        is_recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if is_recorded or value.device.type not in ("cpu", "cuda") or not attention_weights.numel():
            return mmcvs(value, value_spatial_shapes, sampling_locations, attention_weights)
        sizes = [
            (height, width) for height, width in torch.as_tensor(value_spatial_shapes).tolist()
        ]
        output = deformable_attention(value, sizes, sampling_locations, attention_weights)
        if torch.is_autocast_enabled(value.device.type):  # which runs `grid_sample` in fp32
            return output
        return output.to(torch.promote_types(value.dtype, attention_weights.dtype))

    module.multi_scale_deformable_attn_pytorch = attend
