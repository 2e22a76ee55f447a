"""`SwinBlock` computed faster, and storing less for the backward pass. The function is the same."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from swin_det.models.block import Mlp, SwinBlock, WindowAttention
from swin_det.models.bypass import may_bypass
from swin_det.models.fused import Stream, fused_block
from swin_det.models.stock_code import has_stock_code
from swin_det.models.v2 import CosineWindowAttention, SwinV2Block
from swin_det.ops import backends, cosine, lean_linear, sdpa
from swin_det.ops.chunk_attention import attend
from swin_det.ops.chunking import map_chunks
from swin_det.ops.first_order import first_order_only
from swin_det.ops.windows import Chunk, relative_position_bias, window_chunks


class FastSwinBlock(SwinBlock):
    def forward(self, maps: Tensor) -> Tensor:
        """Windows are independent through the whole block, so a CPU takes a chunk of them from
        start to end while it is in cache. A GPU takes the fused form. Without that, it takes
        chunks in inference, to bound its memory."""
        if not self._has_stock_layers(maps):
            return super().forward(maps)
        if self._has_fused_back_end(maps):
            return fused_block(self, Stream(maps)).added()
        attn, grid, area = self.attn, maps.shape[:3], maps.shape[1] * maps.shape[2]
        scales = [self.draw_branch_scale(maps) for _ in range(2)]  # each [B], or None
        padding = attn.padding()
        is_chunked = maps.is_cpu or not torch.is_grad_enabled()
        if not (is_chunked and attn.backend_for(maps) is sdpa):
            return self._on_tokens(
                maps.flatten(0, 2),
                lambda qkv: attn.attend(qkv.unflatten(0, grid), padding).flatten(0, 2),
                scales,
            ).view(maps.shape)

        bias = relative_position_bias(attn.bias_table(), attn.window)

        def on_chunk(tokens: Tensor, chunk: Chunk) -> Tensor:
            return self._on_tokens(
                tokens,
                lambda qkv: attend(qkv, chunk, padding, bias, attn.scale, attn.dropout),
                [None if scale is None else scale[chunk.tokens // area] for scale in scales],
            )

        return map_chunks(on_chunk, maps, window_chunks(maps, attn.window, attn.shift_for(maps)))

    def _on_tokens(
        self, tokens: Tensor, attention: Callable[[Tensor], Tensor], scales: list[Tensor | None]
    ) -> Tensor:
        """[T, C] to the same; `attention` takes [T, 3C] to [T, C], and a scale is [T] or [B]."""
        if _is_dropped(scales[0]):
            tokens = _skip(tokens, self.norm1, self.attn)
        else:
            tokens = _add(tokens, self._attention_branch(tokens, attention), scales[0])
        if _is_dropped(scales[1]):
            return _skip(tokens, self.norm2, self.mlp)
        return _add(tokens, self._mlp_branch(tokens), scales[1])

    def _attention_branch(self, tokens: Tensor, attention: Callable[[Tensor], Tensor]) -> Tensor:
        attended = attention(lean_linear.norm_linear(tokens, self.norm1, self.attn.qkv))
        return lean_linear.linear(attended, self.attn.proj.weight, self.attn.proj.bias)

    def _mlp_branch(self, tokens: Tensor) -> Tensor:
        return lean_linear.norm_mlp(tokens, self.norm2, self.mlp.fc1, self.mlp.fc2)

    def fuses(self, maps: Tensor) -> bool:
        """Return whether `fused_block` may compute this block for these maps."""
        is_asked = backends.asks_for_fusing(self.attn.attention, maps)  # the quickest to tell
        return is_asked and self._has_stock_layers(maps) and self._has_fused_back_end(maps)

    def _has_fused_back_end(self, maps: Tensor) -> bool:
        attn = self.attn
        return backends.fuses(attn.attention, maps, attn.window, attn.head_width, attn.dropout)

    def _has_stock_layers(self, maps: Tensor) -> bool:
        attn, mlp = self.attn, self.mlp
        kind = CosineWindowAttention if isinstance(self, SwinV2Block) else WindowAttention
        if not (may_bypass(maps, [(attn, kind), (mlp, Mlp)]) and has_stock_code(self)):
            return False
        layers: list[tuple[nn.Module, type[nn.Module]]] = [(mlp.act, nn.GELU)]
        layers += [(layer, nn.Linear) for layer in (attn.qkv, attn.proj, mlp.fc1, mlp.fc2)]
        layers += [(layer, nn.LayerNorm) for layer in (self.norm1, self.norm2)]
        layers += [(layer, nn.Dropout) for layer in (attn.drop, mlp.drop)]
        return may_bypass(maps, layers)


class FastSwinV2Block(FastSwinBlock, SwinV2Block):
    attn: CosineWindowAttention

    def _attention_branch(self, tokens: Tensor, attention: Callable[[Tensor], Tensor]) -> Tensor:
        attn = self.attn
        qkv = lean_linear.linear(tokens, attn.qkv.weight, attn.qkv_bias())
        attended = attention(cosine.rescale_(qkv, attn.head_scales()))
        return self.norm1(lean_linear.linear(attended, attn.proj.weight, attn.proj.bias))

    def _mlp_branch(self, tokens: Tensor) -> Tensor:
        return self.norm2(lean_linear.mlp(tokens, self.mlp.fc1, self.mlp.fc2))


def _add(tokens: Tensor, branch: Tensor, scale: Tensor | None) -> Tensor:
    """With no scale, into the branch's own memory, unless autocast has made that narrower."""
    if scale is not None:
        return _AddScaled.apply(tokens, branch, scale[:, None])
    return branch.add_(tokens) if branch.dtype == tokens.dtype else tokens + branch


class _AddScaled(torch.autograd.Function):
    """`tokens + branch * scale` in one pass, with a scale [N, 1] for each of N equal parts."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, branch: Tensor, scale: Tensor) -> Tensor:
        ctx.scale, ctx.dtype, parts = scale, branch.dtype, (len(scale), -1)
        total = tokens.new_empty(
            tokens.shape, dtype=torch.promote_types(tokens.dtype, branch.dtype)
        )
        torch.addcmul(tokens.reshape(parts), branch.reshape(parts), scale, out=total.view(parts))
        return total

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scaled, parts = grad.new_empty(grad.shape, dtype=ctx.dtype), (len(ctx.scale), -1)
        torch.mul(grad.reshape(parts), ctx.scale, out=scaled.view(parts))
        return grad, scaled, None


def _is_dropped(scale: Tensor | None) -> bool:
    """For all these tokens. Asking would make the host wait for a GPU."""
    return scale is not None and scale.is_cpu and not scale.any()


def _skip(tokens: Tensor, *layers: nn.Module) -> Tensor:
    """The layers still get a gradient of 0, which DDP waits for and the optimizer acts on."""
    weights = [weight.flatten()[:0] for layer in layers for weight in layer.parameters()]
    return tokens + torch.cat(weights).sum().to(tokens.dtype)
