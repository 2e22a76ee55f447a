"""The sizes and options of a Swin, checked once."""

from collections.abc import Callable
from dataclasses import dataclass
from math import isfinite
from numbers import Integral, Real
from typing import Any

from torch import nn

from swin_det.errors import InputError
from swin_det.ops import backends
from swin_det.ops.windows import Pair

ARCHS: dict[str, dict[str, Any]] = {
    "tiny": dict(embed_dims=96, depths=(2, 2, 6, 2), num_heads=(3, 6, 12, 24)),
    "small": dict(embed_dims=96, depths=(2, 2, 18, 2), num_heads=(3, 6, 12, 24)),
    "base": dict(embed_dims=128, depths=(2, 2, 18, 2), num_heads=(4, 8, 16, 32)),
    "large": dict(embed_dims=192, depths=(2, 2, 18, 2), num_heads=(6, 12, 24, 48)),
}


@dataclass(frozen=True)
class SwinSpec:
    """The fields mean what `SwinBackbone`'s arguments of the same names do."""

    embed_dims: int
    depths: tuple[int, ...]
    num_heads: tuple[int, ...]
    strides: tuple[int, ...]  # the patch size, then the stride of each merge
    out_indices: tuple[int, ...]
    in_channels: int = 3
    window_size: Pair = (7, 7)
    mlp_ratio: float = 4
    qkv_bias: bool = True
    qk_scale: float | None = None
    patch_norm: bool = True
    drop_rate: float = 0.0
    attn_drop_rate: float = 0.0
    drop_path_rate: float = 0.1
    position_embedding: str = "none"
    pretrain_img_size: Pair = (224, 224)
    with_cp: bool = False
    frozen_stages: int = -1
    attention: str = "auto"
    shift_windows: bool = True
    relative_bias: bool = True
    prune_unused_stages: bool = False
    version: int = 1
    pretrained_window_sizes: tuple[Pair, ...] = ()  # V2's, one for each stage
    make_norm: Callable[[int], nn.LayerNorm] = nn.LayerNorm
    make_activation: Callable[[], nn.Module] = nn.GELU

    @property
    def widths(self) -> list[int]:
        return [self.embed_dims * 2**stage for stage in range(len(self.depths))]

    @property
    def built_stages(self) -> int:
        return max(self.out_indices) + 1 if self.prune_unused_stages else len(self.depths)

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_stages()
        if self.version == 2:
            self._check_v2()
        choices = f"must be one of {', '.join(backends.NAMES)}"
        self._require("attention", self.attention in backends.NAMES, choices)
        kind = self.position_embedding
        holds = kind in ("none", "learned", "sine")
        self._require("position_embedding", holds, "must be 'none', 'learned' or 'sine'")
        holds = kind != "sine" or self.embed_dims % 2 == 0
        self._require("embed_dims", holds, "must be even for a sine embedding")

    def _require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            raise InputError(f"{name}={getattr(self, name)!r}: {rule}.")

    def _check_numbers(self) -> None:
        for name in ("embed_dims", "in_channels"):
            self._require(name, _is_count(getattr(self, name)), "must be a positive integer")
        for name in ("depths", "num_heads", "strides", "window_size", "pretrain_img_size"):
            values = getattr(self, name)
            holds = len(values) > 0 and all(map(_is_count, values))
            self._require(name, holds, "must be positive integers")
        for name in ("window_size", "pretrain_img_size"):
            self._require(name, len(getattr(self, name)) == 2, "give one side, or height and width")
        for name in ("drop_rate", "attn_drop_rate", "drop_path_rate"):
            rate = getattr(self, name)
            self._require(name, _is_number(rate) and 0 <= rate < 1, "must be from 0 to under 1")
        switches = ("qkv_bias", "patch_norm", "with_cp", "shift_windows", "relative_bias")
        for name in (*switches, "prune_unused_stages"):
            self._require(name, getattr(self, name) in (True, False), "must be True or False")
        holds = _is_number(self.mlp_ratio) and self.mlp_ratio * self.embed_dims >= 1
        self._require("mlp_ratio", holds, "must be a positive number")
        holds = self.qk_scale is None or _is_number(self.qk_scale)
        self._require("qk_scale", holds, "must be a number or None")
        is_learned = self.position_embedding == "learned"
        holds = not is_learned or min(self.pretrain_img_size) >= self.strides[0]
        self._require("pretrain_img_size", holds, "must hold at least one patch")

    def _check_v2(self) -> None:
        self._require("qk_scale", self.qk_scale is None, "must be None, as V2 learns its scales")
        windows = self.pretrained_window_sizes
        holds = all(len(window) == 2 and all(map(_is_count, window)) for window in windows)
        rule = f"needs a window, or 0, for each of the {len(self.depths)} stages"
        self._require("pretrained_window_sizes", holds and len(windows) == len(self.depths), rule)

    def _check_stages(self) -> None:
        stages = len(self.depths)
        one_each = f"needs one value for each of the {stages} stages in depths"
        self._require("num_heads", len(self.num_heads) == stages, one_each)
        self._require("strides", len(self.strides) >= stages, one_each)
        for stage, (width, heads) in enumerate(zip(self.widths, self.num_heads, strict=True)):
            rule = f"{heads} heads do not divide the width {width} of stage {stage}"
            self._require("num_heads", width % heads == 0, f"{rule} (embed_dims={self.embed_dims})")
        indices = self.out_indices
        in_range = all(isinstance(index, Integral) and 0 <= index < stages for index in indices)
        holds = in_range and 0 < len(indices) == len(set(indices))
        self._require("out_indices", holds, f"must be distinct stages from 0 to {stages - 1}")
        holds = isinstance(self.frozen_stages, Integral) and -1 <= self.frozen_stages <= stages
        self._require("frozen_stages", holds, f"must be an integer from -1 to {stages}")


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and isfinite(value)
