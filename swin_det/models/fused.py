"""`SwinBlock` and the norms between blocks, computed on a GPU in few kernels.

A block's last addition waits for the norm that follows it, so blocks pass on a `Stream`.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swin_det.models.block import SwinBlock, scale_branch
from swin_det.models.bypass import may_bypass
from swin_det.models.v2 import CosineWindowAttention
from swin_det.ops import backends, kernels
from swin_det.ops.add_norm import Norm, differentiable_add_norm
from swin_det.ops.block_node import Settings, Weights, run_block
from swin_det.ops.lean_linear import product_dtype

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Stream(NamedTuple):
    """The residual stream, with a branch that has yet to be added to it."""

    maps: Tensor  # [B, H, W, C]
    branch: Tensor | None = None  # [B·H·W, C]
    scale: Tensor | None = None  # [B], for stochastic depth
    branch_norm: nn.LayerNorm | None = None  # in V2, which the branch has yet to pass

    def added(self) -> Tensor:
        """Return the maps, with the branch added."""
        if self.branch is None:
            return self.maps
        if self.branch_norm is not None:
            return self._through(self.branch_norm, self.branch.dtype, is_on_branch=True)[0]
        return self.maps + scale_branch(self.branch.view_as(self.maps), self.scale)

    def added_and_normed(self, layer: nn.LayerNorm, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return `added()`, and the layer's result for that in this dtype."""
        stream = self if self.branch_norm is None else Stream(self.added())
        return stream._through(layer, dtype, is_on_branch=False)

    def _through(
        self, layer: nn.LayerNorm, dtype: torch.dtype, is_on_branch: bool
    ) -> tuple[Tensor, Tensor]:
        norm = Norm(layer.weight, layer.bias, layer.eps, is_on_branch)
        tokens = self.maps.flatten(0, 2)
        total, inputs = differentiable_add_norm(tokens, self.branch, self.scale, norm, dtype)
        return total.view(self.maps.shape), inputs.view(self.maps.shape)


def fuses_norm(attention: str, layer: nn.Module, maps: Tensor) -> bool:
    """Return whether a backbone with this back end computes the layer by the fused norm."""
    if not (may_bypass(maps, [(layer, nn.LayerNorm)]) and maps.dtype in _DTYPES):
        return False
    return backends.asks_for_fusing(attention, maps) and kernels.run_on(maps.device)


def normed(
    attention: str, layer: nn.Module, maps: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """Return `layer(maps)`. If it is fused, the result is in `dtype`, by default the layer's."""
    if not (isinstance(layer, nn.LayerNorm) and fuses_norm(attention, layer, maps)):
        return layer(maps)
    return Stream(maps).added_and_normed(layer, dtype or layer.weight.dtype)[1]


def fused_block(block: SwinBlock, stream: Stream, recomputes: bool = False) -> Stream:
    """Apply a block whose layers are stock. If it `recomputes`, only its input is kept."""
    scales = [block.draw_branch_scale(stream.maps) for _ in range(2)]
    if not recomputes:
        return _applied(block, stream, *scales)

    def whole(maps: Tensor) -> Tensor:
        return _applied(block, Stream(maps), *scales).added()

    # The draws are made already. A CUDA graph could not hold the saving of a generator's state.
    return Stream(checkpoint(whole, stream.added(), use_reentrant=False, preserve_rng_state=False))


def _applied(
    block: SwinBlock, stream: Stream, attention_scale: Tensor | None, mlp_scale: Tensor | None
) -> Stream:
    attn, mlp, maps = block.attn, block.mlp, stream.maps
    first: nn.LayerNorm | None
    if isinstance(attn, CosineWindowAttention):  # each norm follows a branch
        first, second, last = stream.branch_norm, block.norm1, block.norm2
        head_scales = attn.head_scales()
    else:
        first, second, last, head_scales = block.norm1, block.norm2, None, None
    linear_layers = _weight_and_bias(attn.qkv.weight, attn.padding())
    for layer in (attn.proj, mlp.fc1, mlp.fc2):
        linear_layers += _weight_and_bias(layer.weight, layer.bias)
    gain, offset = (None, None) if first is None else (first.weight, first.bias)
    weights = Weights(
        gain, offset, second.weight, second.bias, attn.bias_table(), head_scales, *linear_layers
    )
    is_learnt = any(each is not None and each.requires_grad for each in (*stream[:2], *weights))
    settings = Settings(
        grid=maps.shape[:3],
        window=attn.window,
        shift=attn.shift_for(maps),
        logit_scale=attn.scale,
        eps=((first or second).eps, second.eps),
        scales=(stream.scale, attention_scale),
        dtype=product_dtype(attn.qkv.weight),
        keeps_for_backward=is_learnt and torch.is_grad_enabled(),
    )
    tokens, branch = run_block(maps.flatten(0, 2).contiguous(), stream.branch, weights, settings)
    return Stream(tokens.view(maps.shape), branch, mlp_scale, last)


def _weight_and_bias(weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    return [weight, weight.new_zeros(len(weight)) if bias is None else bias]
