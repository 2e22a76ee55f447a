"""One Swin block: window attention, then an MLP, each on a residual branch.

`ops/reference.py` has the attention step by step, and `fast_block.py` and `fused.py` this block
written for speed.
"""

from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_det.models.bypass import is_stock
from swin_det.models.spec import SwinSpec
from swin_det.models.stock_code import has_stock_code, plain_swin_is_intact
from swin_det.ops import backends
from swin_det.ops.windows import Pair, pad_amount

INIT_STD = 0.02  # the official truncation is at ±2, a hundred deviations out: a plain normal


def new_linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """Return a linear layer with Swin's initial weights."""
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=INIT_STD)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class WindowAttention(nn.Module):
    """Multi-head attention within windows, which every second block shifts.

    A variant may override `forward`, or one of its steps: `project`, `bias_table` and `attend`.

    Args:
        spec: The backbone's sizes and options, under the names of `SwinBackbone`'s arguments.
        width: The channels of a token.
        heads: The number of heads.
        shifted: Whether the windows are shifted by half.

    Example:
        >>> class Sharper(WindowAttention):
        ...     def bias_table(self):
        ...         return 2 * super().bias_table()
    """

    def __init__(self, spec: SwinSpec, width: int, heads: int, shifted: bool) -> None:
        super().__init__()
        rows, columns = self.window = spec.window_size
        self.shift = (rows // 2, columns // 2) if shifted and spec.shift_windows else (0, 0)
        self.shifts_small_maps = True  # as detectors do, and classifiers do not
        self.attn_drop_rate = spec.attn_drop_rate
        self.attention = spec.attention
        self.head_width = width // heads
        self._add_layers(spec, width, heads)
        self.proj = new_linear(width, width)
        self.drop = nn.Dropout(spec.drop_rate)

    def _add_layers(self, spec: SwinSpec, width: int, heads: int) -> None:
        self.scale = spec.qk_scale or self.head_width**-0.5
        rows, columns = self.window
        offsets = (2 * rows - 1) * (2 * columns - 1)
        self._table_shape, self.relative_position_bias_table = (offsets, heads), None
        if spec.relative_bias:
            self.relative_position_bias_table = nn.Parameter(INIT_STD * torch.randn(offsets, heads))
        self.qkv = new_linear(width, 3 * width, bias=spec.qkv_bias)

    def project(self, maps: Tensor) -> Tensor:
        """Return the queries, keys and values [..., 3C] of tokens [..., C]."""
        return self.qkv(maps)

    def padding(self) -> Tensor | None:
        """What `project` makes of a zero: [3C]."""
        return self.qkv.bias

    def bias_table(self) -> Tensor:
        """Return the bias of each offset between two tokens: [(2Wh-1)(2Ww-1), heads]."""
        if self.relative_position_bias_table is None:
            return next(self.parameters(), torch.empty(0)).new_zeros(self._table_shape)
        return self.relative_position_bias_table

    @property
    def dropout(self) -> float:
        return self.attn_drop_rate if self.training else 0.0

    def shift_for(self, maps: Tensor) -> Pair:
        if self.shifts_small_maps:
            return self.shift
        is_small = maps.shape[1] <= self.window[0] or maps.shape[2] <= self.window[1]
        return (0, 0) if is_small else self.shift

    def backend_for(self, maps: Tensor) -> ModuleType:
        name = self.attention if plain_swin_is_intact() else "reference"
        return backends.choose(name, maps, self.window, self.head_width, self.dropout)

    def attend(self, qkv: Tensor, padding: Tensor | None) -> Tensor:
        """Attend within windows: [B, H, W, 3C] to [B, H, W, C].

        `padding` [3C] fills the windows at the edges. A variant gets whole windows, and `None`.
        """
        table = self.bias_table()
        return self.backend_for(qkv).window_attention(
            qkv, padding, table, self.window, self.shift_for(qkv), self.scale, self.dropout
        )

    def forward(self, maps: Tensor) -> Tensor:
        """[B, H, W, C] to the same. The map is padded with zeros to whole windows."""
        if has_stock_code(self) and is_stock(self.qkv, nn.Linear):  # a zero then becomes the bias
            return self.drop(self.proj(self.attend(self.project(maps), self.padding())))
        (rows, columns), (height, width) = self.window, maps.shape[1:3]
        padded = F.pad(maps, (0, 0, 0, pad_amount(width, columns), 0, pad_amount(height, rows)))
        return self.drop(self.proj(self.attend(self.project(padded), None)[:, :height, :width]))


class Mlp(nn.Module):
    def __init__(self, spec: SwinSpec, width: int) -> None:
        super().__init__()
        hidden = int(width * spec.mlp_ratio)
        self.fc1 = new_linear(width, hidden)
        self.act = spec.make_activation()
        self.fc2 = new_linear(hidden, width)
        self.drop = nn.Dropout(spec.drop_rate)

    def forward(self, tokens: Tensor) -> Tensor:
        """[..., C] to the same."""
        return self.drop(self.fc2(self.drop(self.act(self.fc1(tokens)))))


class SwinBlock(nn.Module):
    """Window attention and then an MLP, each on a residual branch.

    A variant overrides `forward`, or sets `attention_class`.

    Args:
        spec: The backbone's sizes and options, under the names of `SwinBackbone`'s arguments.
        width: The channels of a token.
        heads: The number of attention heads.
        shifted: Whether the windows are shifted by half.
        drop_path_rate: The probability that an image skips a branch in training.

    Example:
        >>> class Parallel(SwinBlock):
        ...     def forward(self, maps):
        ...         branches = self.attn(self.norm1(maps)) + self.mlp(self.norm2(maps))
        ...         return maps + self.drop_path(branches)
        >>> class ParallelSwin(SwinBackbone):
        ...     block_class = Parallel
    """

    attention_class = WindowAttention

    def __init__(
        self, spec: SwinSpec, width: int, heads: int, shifted: bool, drop_path_rate: float
    ) -> None:
        super().__init__()
        self.drop_path_rate = drop_path_rate
        self.norm1 = spec.make_norm(width)
        self.attn = self.attention_class(spec, width, heads, shifted)
        self.norm2 = spec.make_norm(width)
        self.mlp = Mlp(spec, width)

    def forward(self, maps: Tensor) -> Tensor:
        """[B, H, W, C] to the same."""
        maps = maps + self.drop_path(self.attn(self.norm1(maps)))
        return maps + self.drop_path(self.mlp(self.norm2(maps)))

    def drop_path(self, branch: Tensor) -> Tensor:
        """Stochastic depth: in training, each image skips the branch with some probability."""
        return scale_branch(branch, self.draw_branch_scale(branch))

    def draw_branch_scale(self, maps: Tensor) -> Tensor | None:
        """[B]: 0 for an image that skips, and for the others what keeps the mean unchanged."""
        if not (self.training and self.drop_path_rate):
            return None
        kept = torch.rand(maps.shape[0], device=maps.device) >= self.drop_path_rate
        return kept / (1 - self.drop_path_rate)


def scale_branch(branch: Tensor, scale: Tensor | None) -> Tensor:
    """Multiply [N, ...] by [N]."""
    if scale is None:
        return branch
    return (branch * scale.view(-1, *[1] * (branch.ndim - 1))).to(branch.dtype)
