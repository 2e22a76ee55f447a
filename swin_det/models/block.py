"""One Swin block: window attention, then an MLP, each on a residual branch."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor, nn

from swin_det.models.bypass import may_bypass
from swin_det.models.spec import SwinSpec
from swin_det.ops import backends, lean_linear, sdpa
from swin_det.ops.chunk_attention import attend
from swin_det.ops.chunking import map_chunks
from swin_det.ops.windows import Chunk, Pair, relative_position_bias, window_chunks


class WindowAttention(nn.Module):
    def __init__(self, spec: SwinSpec, width: int, heads: int, shifted: bool) -> None:
        super().__init__()
        rows, columns = self.window = spec.window_size
        self.shift = (rows // 2, columns // 2) if shifted and spec.shift_windows else (0, 0)
        self.shifts_small_maps = True  # as detectors do, and classifiers do not
        self.attn_drop_rate = spec.attn_drop_rate
        self.attention = spec.attention
        self.head_width = width // heads
        self.scale = spec.qk_scale or self.head_width**-0.5
        offsets = (2 * rows - 1) * (2 * columns - 1)
        self.relative_position_bias_table: Tensor
        table = torch.zeros(offsets, heads)
        if spec.relative_bias:
            self.relative_position_bias_table = nn.Parameter(table)
        else:
            self.register_buffer("relative_position_bias_table", table, persistent=False)
        self.qkv = nn.Linear(width, 3 * width, bias=spec.qkv_bias)
        self.proj = nn.Linear(width, width)
        self.drop = nn.Dropout(spec.drop_rate)

    @property
    def dropout(self) -> float:
        return self.attn_drop_rate if self.training else 0.0

    def shift_for(self, maps: Tensor) -> Pair:
        if self.shifts_small_maps:
            return self.shift
        is_small = maps.shape[1] <= self.window[0] or maps.shape[2] <= self.window[1]
        return (0, 0) if is_small else self.shift

    def backend_for(self, maps: Tensor) -> ModuleType:
        return backends.choose(self.attention, maps, self.window, self.head_width, self.dropout)

    def attend(self, qkv: Tensor) -> Tensor:
        """[B, H, W, 3C] to [B, H, W, C]."""
        table = self.relative_position_bias_table
        return self.backend_for(qkv).window_attention(
            qkv, self.qkv.bias, table, self.window, self.shift_for(qkv), self.scale, self.dropout
        )

    def forward(self, maps: Tensor) -> Tensor:
        """[B, H, W, C] to the same."""
        return self.drop(self.proj(self.attend(self.qkv(maps))))


class Mlp(nn.Module):
    def __init__(self, spec: SwinSpec, width: int) -> None:
        super().__init__()
        hidden = int(width * spec.mlp_ratio)
        self.fc1 = nn.Linear(width, hidden)
        self.act = spec.make_activation()
        self.fc2 = nn.Linear(hidden, width)
        self.drop = nn.Dropout(spec.drop_rate)

    def forward(self, tokens: Tensor) -> Tensor:
        """[..., C] to the same."""
        return self.drop(self.fc2(self.drop(self.act(self.fc1(tokens)))))


class SwinBlock(nn.Module):
    def __init__(
        self, spec: SwinSpec, width: int, heads: int, shifted: bool, drop_path_rate: float
    ) -> None:
        super().__init__()
        self.drop_path_rate = drop_path_rate
        self.norm1 = spec.make_norm(width)
        self.attn = WindowAttention(spec, width, heads, shifted)
        self.norm2 = spec.make_norm(width)
        self.mlp = Mlp(spec, width)

    def forward(self, maps: Tensor) -> Tensor:
        """[B, H, W, C] to the same."""
        weights = self._draw_branch_weights(maps)
        if self._may_run_lean(maps):
            return self._forward_lean(maps, weights)
        weights = None if weights is None else weights[..., None, None]
        maps = _add_branch(maps, self.attn(self.norm1(maps)), weights, 0)
        return _add_branch(maps, self.mlp(self.norm2(maps)), weights, 1)

    def _draw_branch_weights(self, maps: Tensor) -> Tensor | None:
        """Stochastic depth: while training, each image skips each branch at the block's rate."""
        if not (self.training and self.drop_path_rate):
            return None
        kept = torch.rand(2, maps.shape[0], 1, device=maps.device) >= self.drop_path_rate
        return kept / (1 - self.drop_path_rate)  # [branch, B, 1]

    def _may_run_lean(self, maps: Tensor) -> bool:
        attn, mlp = self.attn, self.mlp
        if not may_bypass(maps, [(attn, WindowAttention), (mlp, Mlp)]):
            return False
        layers: list[tuple[nn.Module, type[nn.Module]]] = [(mlp.act, nn.GELU)]
        layers += [(layer, nn.Linear) for layer in (attn.qkv, attn.proj, mlp.fc1, mlp.fc2)]
        layers += [(layer, nn.LayerNorm) for layer in (self.norm1, self.norm2)]
        layers += [(layer, nn.Dropout) for layer in (attn.drop, mlp.drop)]
        return attn.attention != "reference" and may_bypass(maps, layers)

    def _forward_lean(self, maps: Tensor, weights: Tensor | None) -> Tensor:
        """The same function, storing less for backward. Windows are independent through the
        whole block, so a CPU takes a chunk of them from start to end while it is in cache."""
        attn, area = self.attn, maps.shape[1] * maps.shape[2]
        if not (maps.is_cpu and attn.backend_for(maps) is sdpa):
            return self._on_tokens(
                maps.flatten(0, 2),
                lambda qkv: attn.attend(qkv.unflatten(0, maps.shape[:3])).flatten(0, 2),
                None if weights is None else weights.repeat_interleave(area, dim=1),
            ).view(maps.shape)

        bias = relative_position_bias(attn.relative_position_bias_table, attn.window)

        def on_chunk(tokens: Tensor, chunk: Chunk) -> Tensor:
            return self._on_tokens(
                tokens,
                lambda qkv: attend(qkv, chunk, attn.qkv.bias, bias, attn.scale, attn.dropout),
                None if weights is None else weights[:, chunk.tokens // area],
            )

        return map_chunks(on_chunk, maps, window_chunks(maps, attn.window, attn.shift_for(maps)))

    def _on_tokens(
        self, tokens: Tensor, attention: Callable[[Tensor], Tensor], weights: Tensor | None
    ) -> Tensor:
        """[T, C] to the same; `attention` takes [T, 3C] to [T, C], and `weights` is [2, T, 1]."""
        attended = attention(lean_linear.norm_linear(tokens, self.norm1, self.attn.qkv))
        tokens = _add_branch(tokens, lean_linear.linear(attended, self.attn.proj), weights, 0)
        branch = lean_linear.norm_mlp(tokens, self.norm2, self.mlp.fc1, self.mlp.fc2)
        return _add_branch(tokens, branch, weights, 1)


def _add_branch(trunk: Tensor, branch: Tensor, weights: Tensor | None, number: int) -> Tensor:
    if weights is None:
        return trunk + branch
    return trunk + (branch * weights[number]).to(branch.dtype)
