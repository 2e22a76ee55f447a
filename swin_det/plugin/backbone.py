"""The Swin trunk under mmdet's argument names, with pretrained weights."""

import re
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from os import PathLike
from typing import Any

import torch
from mmengine.logging import print_log
from mmengine.model import BaseModule
from torch import Tensor, nn

from swin_det.errors import InputError
from swin_det.models.attention_maps import attention_maps
from swin_det.models.spec import ARCHS, SwinSpec
from swin_det.models.trunk import SwinTrunk
from swin_det.weights import layouts
from swin_det.weights.checkpoint import read_checkpoint
from swin_det.weights.fitting import (
    OUTPUT_NORM,
    is_past_stage,
    require_same_version,
    variant_weights_for,
)
from swin_det.weights.layouts import CLASSIFIER_LAYERS, SwinWeights, find_swin, swin_prefixes
from swin_det.weights.resizing import resize_to_fit

from mmcv.cnn import build_activation_layer, build_norm_layer
from mmdet.registry import MODELS


@MODELS.register_module()
class SwinBackbone(SwinTrunk, BaseModule):
    """The Swin Transformer as a backbone that gives feature maps at any image size.

    The arguments before `arch` are those of mmdet's `SwinTransformer`, in the same order and with
    the same meanings. A bad argument raises an `InputError` that names it.

    Args:
        pretrain_img_size: The image size that a learned position embedding is made for.
        in_channels: The channels of an image.
        embed_dims: The width of the first stage, which each later one doubles. Default: `arch`'s.
        patch_size: The side of the patches that become tokens.
        window_size: The side of an attention window, or its height and width.
        mlp_ratio: The width of a block's MLP, as a multiple of the stage's.
        depths: The blocks in each stage, for any number of stages. Default: `arch`'s.
        num_heads: The attention heads in each stage. Default: `arch`'s.
        strides: The stride before each stage. Default: `patch_size`, and then 2.
        out_indices: The stages whose maps are returned. Default: the first four.
        qkv_bias: Whether queries, keys and values have a bias.
        qk_scale: The factor on attention logits. Default: one over the root of a head's width.
        patch_norm: Whether the patch embedding and the merges have a norm.
        drop_rate: The dropout after the embeddings and the linear layers.
        attn_drop_rate: The dropout on attention weights.
        drop_path_rate: The stochastic depth of the last block. It rises linearly from 0.
        use_abs_pos_embed: Whether to add a learned position embedding, resized to each input.
        act_cfg: The config of the MLP's activation. Default: GELU.
        norm_cfg: The config of the norms, which must be of the type `"LN"`.
        with_cp: Whether to recompute each block in the backward pass, to save memory.
        pretrained: The weights that `init_weights` loads: a path, a URL or `hf://owner/name`.
        convert_weights: It has no effect, as the layout of the weights is recognised.
        frozen_stages: 0 freezes the embeddings, and k also freezes k stages with their output
            norms. This is mmdet's count, which freezes one stage more than the official code's.
        init_cfg: `dict(type="Pretrained", checkpoint=...)`, in place of `pretrained`. Its
            `prefix` chooses among several backbones in one file.
        arch: The size: `"tiny"`, `"small"`, `"base"` or `"large"`.
        attention: The back end: `"auto"`, `"sdpa"`, `"reference"` or `"triton"`. `"auto"` is
            `"triton"` on a GPU where that runs, and otherwise `"sdpa"`.
        position_embedding: `"learned"`, which is the same as `use_abs_pos_embed`, or `"sine"`.
        shift_windows: Whether every second block shifts its windows. It is for ablations.
        relative_bias: Whether attention has a relative position bias. It is for ablations.
        prune_unused_stages: Whether to leave out the stages after the last of `out_indices`, and
            ignore their weights in a file. The outputs stay the same.
        in_chans: The official code's name for `in_channels`.
        embed_dim: The official code's name for `embed_dims`.
        ape: The official code's name for `use_abs_pos_embed`.
        use_checkpoint: The official code's name for `with_cp`.

    Attributes:
        num_features: The width of each stage.
        frozen_stages: As the argument. Setting it freezes or thaws the weights at once.
        block_class: The class of the blocks, which a subclass may set to its own `SwinBlock`.

    Example:
        >>> backbone = SwinBackbone(pretrained="hf://microsoft/swin-tiny-patch4-window7-224")
        >>> backbone.init_weights()
        >>> [tuple(maps.shape[1:]) for maps in backbone(torch.randn(1, 3, 250, 331))]
        [(96, 63, 83), (192, 32, 42), (384, 16, 21), (768, 8, 11)]
    """

    init_cfg: dict[str, Any] | None
    is_init: bool

    def __init__(
        self,
        pretrain_img_size: int | Sequence[int] = 224,
        in_channels: int = 3,
        embed_dims: int | None = None,
        patch_size: int = 4,
        window_size: int | Sequence[int] = 7,
        mlp_ratio: float = 4,
        depths: Sequence[int] | None = None,
        num_heads: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        out_indices: Sequence[int] | None = None,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        patch_norm: bool = True,
        drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        drop_path_rate: float = 0.1,
        use_abs_pos_embed: bool = False,
        act_cfg: Mapping[str, Any] | None = None,
        norm_cfg: Mapping[str, Any] | None = None,
        with_cp: bool = False,
        pretrained: str | PathLike[str] | None = None,
        convert_weights: bool = False,
        frozen_stages: int = -1,
        init_cfg: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        *,
        arch: str = "tiny",
        attention: str = "auto",
        position_embedding: str | None = None,
        shift_windows: bool = True,
        relative_bias: bool = True,
        prune_unused_stages: bool = False,
        in_chans: int | None = None,
        embed_dim: int | None = None,
        ape: bool | None = None,
        use_checkpoint: bool | None = None,
    ) -> None:
        in_channels = _either(3, in_channels=in_channels, in_chans=in_chans)
        embed_dims = _either(None, embed_dims=embed_dims, embed_dim=embed_dim)
        with_cp = _either(False, with_cp=with_cp, use_checkpoint=use_checkpoint)
        use_abs_pos_embed = _either(False, use_abs_pos_embed=use_abs_pos_embed, ape=ape)
        if not isinstance(arch, str) or arch not in ARCHS:
            raise InputError(f"arch={arch!r}: must be one of {', '.join(ARCHS)}.")
        size = ARCHS[arch]
        depths = _as_tuple(size["depths"] if depths is None else depths)
        strides = (patch_size, *[2] * (len(depths) - 1)) if strides is None else _as_tuple(strides)
        if not isinstance(patch_size, int) or patch_size < 1 or strides[:1] != (patch_size,):
            raise InputError(f"patch_size={patch_size!r}: must be above 0 and first in {strides=}.")
        spec = SwinSpec(
            embed_dims=size["embed_dims"] if embed_dims is None else embed_dims,
            depths=depths,
            num_heads=_as_tuple(size["num_heads"] if num_heads is None else num_heads),
            strides=strides,
            out_indices=_as_tuple(range(len(depths))[:4] if out_indices is None else out_indices),
            in_channels=in_channels,
            window_size=as_pair(window_size),
            mlp_ratio=mlp_ratio,
            qkv_bias=qkv_bias,
            qk_scale=qk_scale,
            patch_norm=patch_norm,
            drop_rate=drop_rate,
            attn_drop_rate=attn_drop_rate,
            drop_path_rate=drop_path_rate,
            position_embedding=_position_kind(position_embedding, use_abs_pos_embed),
            pretrain_img_size=as_pair(pretrain_img_size),
            with_cp=with_cp,
            frozen_stages=frozen_stages,
            attention=attention,
            shift_windows=shift_windows,
            relative_bias=relative_bias,
            prune_unused_stages=prune_unused_stages,
            make_norm=partial(_build_norm, norm_cfg or dict(type="LN")),
            make_activation=partial(_build_activation, act_cfg or dict(type="GELU")),
        )
        spec = self._adapted(spec)
        BaseModule.__init__(self, _pretrained_cfg(init_cfg, pretrained))
        SwinTrunk.__init__(self, spec)
        self.out_indices = spec.out_indices
        self.num_features = spec.widths
        self._awaits_weights = self.init_cfg is not None

    def _adapted(self, spec: SwinSpec) -> SwinSpec:
        return spec

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Compute the feature maps.

        Args:
            images: Normalised images `[B, in_channels, H, W]`, of any size from one pixel.

        Returns:
            A map `[B, C, h, w]` for each of `out_indices`, each after its own LayerNorm. The
            default strides are 4, 8, 16 and 32, and sides are rounded up.
        """
        if self._awaits_weights and not torch.compiler.is_compiling():
            message = "weights are random until init_weights() loads its init_cfg."
            warnings.warn(f"{type(self).__name__}'s {message}", stacklevel=2)
        return super().forward(images)

    def attention_maps(
        self, images: Tensor, stage: int, block: int, at: tuple[float, float]
    ) -> Tensor:
        """Show where one token attends. The model runs as in evaluation.

        Args:
            images: Normalised images `[B, in_channels, H, W]`.
            stage: The stage, from 0.
            block: The block within it, from 0. Odd ones have shifted windows.
            at: The pixel `(x, y)` whose token to follow.

        Returns:
            The attention weights `[B, heads, h, w]` on the stage's grid, which are 0 outside the
            token's window. Where that holds padding, they sum to less than 1.

        Example:
            >>> SwinBackbone().attention_maps(torch.randn(1, 3, 64, 96), 1, 0, at=(40, 20)).shape
            torch.Size([1, 6, 8, 12])
        """
        return attention_maps(self, images, stage, block, at)

    def get_layer_depth(self, param_name: str, prefix: str = "") -> tuple[int, int]:
        """Place a weight in the order of the layers, for learning rates that fall with depth.

        Args:
            param_name: The weight's name.
            prefix: What the names of this backbone's weights start with, such as `"backbone."`.

        Returns:
            Its depth, and the number of depths. The embeddings have 0, each block one more, and a
            merge that of the block before it. Output norms and all other weights have the last.
        """
        depths, name = self.spec.depths, param_name.removeprefix(prefix)
        count = sum(depths) + 2
        if not param_name.startswith(prefix):
            return count - 1, count
        if name.startswith(("patch_embed.", layouts.POSITIONS)):
            return 0, count
        if found := re.match(r"stages\.(\d+)\.(?:blocks\.(\d+))?", name):
            stage = int(found[1])
            return sum(depths[:stage]) + (int(found[2]) + 1 if found[2] else depths[stage]), count
        return count - 1, count

    def init_weights(self) -> None:
        """Load the weights that `init_cfg` names, whole or not at all."""
        if self.is_init:
            return
        if self.init_cfg is None:
            name = type(self).__name__
            print_log(f"{name} has no init_cfg, so it starts from random weights.", "current")
        else:
            source, prefix = self.init_cfg["checkpoint"], self.init_cfg.get("prefix")
            prefix = f"{prefix.rstrip('.')}." if prefix else None
            self.start_from(find_swin(read_checkpoint(source).weights, source, prefix), source)
        self.is_init = True

    def start_from(self, found: SwinWeights, source: object) -> None:
        """Load pretrained weights, which may lack or add the layers that differ between uses."""
        self._require_same_windows(found, source)
        own, window = self.state_dict(), self.spec.window_size
        beside = layouts.under_prefix(found.others, found.prefix)  # what a subclass may have added
        given = found.swin | {name: value for name, value in beside.items() if name in own}
        weights, report = variant_weights_for(given, own, self._stock_outline(), window, source)
        self.load_state_dict(weights, strict=False)
        loaded = f"Loaded {len(weights)} tensors from {source} ({found.layout} layout)"
        print_log(f"{loaded}{report}.", "current")

    def _stock_outline(self) -> dict[str, Tensor]:
        """Return the names and shapes that the weights would have with no subclass or adapter."""
        with torch.device("meta"):
            outline = SwinTrunk(self.spec).state_dict()
        own = self.state_dict()  # a classifier ends in other layers
        ending = {name: own[name] for name in own if name.startswith(CLASSIFIER_LAYERS)}
        return {k: v for k, v in outline.items() if not (ending and OUTPUT_NORM.match(k))} | ending

    def _require_same_windows(self, found: SwinWeights, source: object) -> None:
        """V1's tables are resized to any window."""

    def convert_in_place(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Rewrite the entries under `prefix` into this module's layout and sizes."""
        given, own = layouts.under_prefix(state_dict, prefix), self.state_dict()
        has_stem = swin_prefixes(given)
        found = find_swin(given, "The state dict") if has_stem else layouts.split_at(given, "")
        require_same_version(own, found.swin, "The state dict")
        self._require_same_windows(found, "The state dict")
        weights, resized = resize_to_fit(found.swin, own, self.spec.window_size)
        if self.spec.prune_unused_stages:
            weights = {k: v for k, v in weights.items() if not is_past_stage(k, len(self.stages))}
        notes = [f"resized {', '.join(resized)}"] if resized else []
        if "norm.weight" in weights and "norm.weight" not in own:  # a classifier's
            weights = {k: v for k, v in weights.items() if not k.startswith(CLASSIFIER_LAYERS)}
            if fresh := {k: v for k, v in own.items() if OUTPUT_NORM.match(k) and k not in weights}:
                weights |= fresh
                notes.append("left the output norms as they were, since a classifier has none")
        if notes:
            print_log(f"{type(self).__name__} {' and '.join(notes)}.", "current")
        for name in given:
            del state_dict[prefix + name]
        # Beside a nested Swin lies the rest of its detector. The loader reports other strays.
        weights |= {} if found.prefix else found.others
        state_dict.update(layouts.with_prefix(weights, prefix))

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # The one method that both torch's and mmengine's loaders call, on their own copy.
        self.convert_in_place(state_dict, prefix)
        self._awaits_weights &= not any(k.startswith(f"{prefix}patch_embed.") for k in state_dict)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _either(default: Any, **spellings: Any) -> Any:
    """One setting, under mmdet's name and under the official one."""
    (name, value), (alias, alias_value) = spellings.items()
    if alias_value is None:
        return value
    if value not in (default, alias_value):
        raise InputError(f"{name}={value!r} and {alias}={alias_value!r} are one setting; keep one.")
    return alias_value


def _position_kind(kind: str | None, use_abs_pos_embed: Any) -> str:
    if use_abs_pos_embed not in (True, False):
        raise InputError(f"use_abs_pos_embed={use_abs_pos_embed!r}: must be True or False.")
    if use_abs_pos_embed and kind not in (None, "learned"):
        raise InputError(f"use_abs_pos_embed=True conflicts with position_embedding={kind!r}.")
    return "learned" if use_abs_pos_embed else kind or "none"


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, list | tuple | range) else (values,)


def as_pair(sides: Any) -> Any:
    sides = _as_tuple(sides)
    return sides * 2 if len(sides) == 1 else sides


def _build_norm(cfg: Mapping[str, Any], width: int) -> nn.LayerNorm:
    try:
        _, norm = build_norm_layer(dict(cfg), width)
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"norm_cfg={cfg!r}: {error}") from error
    if type(norm) is not nn.LayerNorm:
        raise InputError(f"norm_cfg={cfg!r}: tokens are channels-last, so the type must be 'LN'.")
    return norm


def _build_activation(cfg: Mapping[str, Any]) -> nn.Module:
    try:
        return build_activation_layer(dict(cfg))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"act_cfg={cfg!r}: {error}") from error


def _pretrained_cfg(init_cfg: Any, pretrained: Any) -> dict[str, Any] | None:
    if pretrained is not None:
        if init_cfg:
            raise InputError("pretrained and init_cfg are both set; keep one.")
        if not isinstance(pretrained, str | PathLike):
            raise InputError(f"pretrained={pretrained!r}: must be a path, URL or hf://owner/name.")
        return dict(type="Pretrained", checkpoint=str(pretrained))
    if not init_cfg:
        return None
    cfg, *others = _as_tuple(init_cfg)
    is_pretrained = isinstance(cfg, Mapping) and cfg.get("type", "Pretrained") == "Pretrained"
    if others or not (is_pretrained and cfg.get("checkpoint")):
        raise InputError(
            f"init_cfg={init_cfg!r}: must be None or dict(type='Pretrained', checkpoint=...)."
        )
    return deepcopy(dict(cfg))
