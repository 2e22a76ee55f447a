"""What Swin V2 changes in a block: cosine attention, a bias from an MLP, and norms after each
branch."""

from math import log

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_det.models.block import SwinBlock, WindowAttention, new_linear
from swin_det.models.spec import SwinSpec
from swin_det.ops import cosine

_FIRST_SCALE, _MAX_SCALE = 10, 100
_BIAS_WIDTH, _MAX_BIAS = 512, 16


class CosineWindowAttention(WindowAttention):
    def _add_layers(self, spec: SwinSpec, width: int, heads: int) -> None:
        self.scale = 1.0  # the queries carry it
        self.pretrained_window = spec.pretrained_window_sizes[spec.widths.index(width)]
        self.logit_scale = nn.Parameter(torch.full((heads, 1, 1), log(_FIRST_SCALE)))
        self.cpb_mlp = None  # the continuous position bias
        if spec.relative_bias:
            last = new_linear(_BIAS_WIDTH, heads, bias=False)
            self.cpb_mlp = nn.Sequential(new_linear(2, _BIAS_WIDTH), nn.ReLU(), last)
        self.q_bias, self.v_bias = (
            nn.Parameter(torch.zeros(width)) if spec.qkv_bias else None for _ in range(2)
        )
        self.qkv = new_linear(width, 3 * width, bias=False)

    def head_scales(self) -> Tensor:
        """[heads]"""
        return self.logit_scale.flatten().clamp(max=log(_MAX_SCALE)).exp()

    def qkv_bias(self) -> Tensor | None:
        """[3C]; the key has none."""
        if self.q_bias is None or self.v_bias is None:
            return None
        return torch.cat([self.q_bias, torch.zeros_like(self.v_bias), self.v_bias])

    def project(self, maps: Tensor) -> Tensor:
        qkv, bias = self.qkv(maps), self.qkv_bias()
        return cosine.rescaled(
            qkv if bias is None else qkv + bias.to(qkv.dtype), self.head_scales()
        )

    def padding(self) -> Tensor | None:
        """Its key is 0, and nothing reads what its query finds, so neither needs rescaling."""
        return self.qkv_bias()

    def bias_table(self) -> Tensor:
        like = self.logit_scale
        offsets = [
            torch.arange(1 - side, side, device=like.device) * 8 / max(pretrained - 1, 1)
            for side, pretrained in zip(self.window, self.pretrained_window, strict=True)
        ]
        pairs = torch.stack(torch.meshgrid(*offsets, indexing="ij"), -1).flatten(0, 1)  # dy, dx
        if self.cpb_mlp is None:
            return like.new_zeros(pairs.shape[0], like.shape[0])
        spaced = pairs.sign() * torch.log2(1 + pairs.abs()) / 3
        return _MAX_BIAS * F.sigmoid(self.cpb_mlp(spaced.to(like.dtype)).to(like.dtype))


class SwinV2Block(SwinBlock):
    attention_class = CosineWindowAttention

    def forward(self, maps: Tensor) -> Tensor:
        """[B, H, W, C] to the same."""
        maps = maps + self.drop_path(self.norm1(self.attn(maps)))
        return maps + self.drop_path(self.norm2(self.mlp(maps)))
