"""One Swin block: window attention, then an MLP, each on a residual branch."""

import torch
from torch import Tensor, nn

from swin_det.models.spec import SwinSpec
from swin_det.ops.backends import backend_named


class WindowAttention(nn.Module):
    def __init__(self, spec: SwinSpec, width: int, heads: int, shifted: bool) -> None:
        super().__init__()
        rows, columns = self.window = spec.window_size
        self.shift = (rows // 2, columns // 2) if shifted else (0, 0)
        self.scale = spec.qk_scale or (width // heads) ** -0.5
        self.attn_drop_rate = spec.attn_drop_rate
        self.attend = backend_named(spec.attention)
        offsets = (2 * rows - 1) * (2 * columns - 1)
        self.relative_position_bias_table = nn.Parameter(torch.zeros(offsets, heads))
        self.qkv = nn.Linear(width, 3 * width, bias=spec.qkv_bias)
        self.proj = nn.Linear(width, width)
        self.drop = nn.Dropout(spec.drop_rate)

    def forward(self, maps: Tensor) -> Tensor:
        """[B, H, W, C] to the same."""
        attended = self.attend(
            self.qkv(maps),
            self.qkv.bias,
            self.relative_position_bias_table,
            self.window,
            self.shift,
            self.scale,
            self.attn_drop_rate if self.training else 0.0,
        )
        return self.drop(self.proj(attended))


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
        maps = self._add_branch(maps, self.attn(self.norm1(maps)))
        return self._add_branch(maps, self.mlp(self.norm2(maps)))

    def _add_branch(self, maps: Tensor, branch: Tensor) -> Tensor:
        """Stochastic depth: while training, each image skips the branch at the block's rate."""
        if not (self.training and self.drop_path_rate):
            return maps + branch
        kept = torch.rand(len(maps), 1, 1, 1, device=maps.device) >= self.drop_path_rate
        return torch.addcmul(
            maps, branch, kept.to(branch.dtype), value=1 / (1 - self.drop_path_rate)
        )
