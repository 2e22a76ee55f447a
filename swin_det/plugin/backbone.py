"""The Swin trunk under mmdet's argument names, with pretrained weights."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from os import PathLike
from typing import Any

from mmengine.logging import print_log
from mmengine.model import BaseModule
from torch import Tensor, nn

from swin_det.errors import InputError, some_of
from swin_det.models.spec import SIZES, SwinSpec
from swin_det.models.trunk import SwinTrunk
from swin_det.weights.layouts import Weights, backbone_prefix, to_own_layout, under_prefix
from swin_det.weights.matching import describe_mismatch
from swin_det.weights.sources import read_checkpoint

from mmcv.cnn import build_activation_layer, build_norm_layer
from mmdet.registry import MODELS

_OUTPUT_NORM = re.compile(r"norm\d+\.")
_POSITIONS = "absolute_pos_embed"


@MODELS.register_module()
class SwinBackbone(SwinTrunk, BaseModule):
    """Images [B, channels, H, W] of any size to a tuple of NCHW feature maps.

    It takes every argument of mmdet's `SwinTransformer`, in the same order and with the same
    meanings. `arch` (tiny, small, base, large) fills in whichever of `embed_dims`, `depths` and
    `num_heads` are not given, and `attention` names the back end. `convert_weights` has no
    effect, because a file's layout is recognised. docs/backbone.md describes each argument.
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
    ) -> None:
        if not isinstance(arch, str) or arch not in SIZES:
            raise InputError(f"arch={arch!r}: must be one of {', '.join(SIZES)}.")
        size = SIZES[arch]
        depths = _as_tuple(size["depths"] if depths is None else depths)
        strides = (patch_size, *[2] * (len(depths) - 1)) if strides is None else _as_tuple(strides)
        if not isinstance(patch_size, int) or patch_size < 1 or strides[:1] != (patch_size,):
            raise InputError(
                f"patch_size={patch_size!r}: must be a positive integer, and the first of "
                f"strides={strides}."
            )
        spec = SwinSpec(
            embed_dims=size["embed_dims"] if embed_dims is None else embed_dims,
            depths=depths,
            num_heads=_as_tuple(size["num_heads"] if num_heads is None else num_heads),
            strides=strides,
            out_indices=_as_tuple(range(len(depths))[:4] if out_indices is None else out_indices),
            in_channels=in_channels,
            window_size=_as_pair(window_size),
            mlp_ratio=mlp_ratio,
            qkv_bias=qkv_bias,
            qk_scale=qk_scale,
            patch_norm=patch_norm,
            drop_rate=drop_rate,
            attn_drop_rate=attn_drop_rate,
            drop_path_rate=drop_path_rate,
            use_abs_pos_embed=use_abs_pos_embed,
            pretrain_img_size=_as_pair(pretrain_img_size),
            with_cp=with_cp,
            frozen_stages=frozen_stages,
            attention=attention,
            make_norm=partial(_build_norm, norm_cfg or dict(type="LN")),
            make_activation=partial(_build_activation, act_cfg or dict(type="GELU")),
        )
        BaseModule.__init__(self, _pretrained_cfg(init_cfg, pretrained))
        SwinTrunk.__init__(self, spec)
        self.out_indices = spec.out_indices
        self.num_features = spec.widths

    def init_weights(self) -> None:
        """Load the weights that `init_cfg` names, whole or not at all."""
        if self.is_init:
            return
        if self.init_cfg is None:
            print_log("SwinBackbone has no init_cfg, so it starts from random weights.", "current")
        else:
            self._load_pretrained(self.init_cfg["checkpoint"], self.init_cfg.get("prefix"))
        self.is_init = True

    def _load_pretrained(self, source: str, prefix: str | None) -> None:
        weights = read_checkpoint(source)["state_dict"]
        try:
            prefix = f"{prefix.rstrip('.')}." if prefix else backbone_prefix(weights)
        except InputError as error:
            raise InputError(f"Cannot load {source}: {error}") from None
        given, wanted = self._adapted(under_prefix(weights, prefix)), self.state_dict()

        # Classifiers have no output norms, and detectors differ in which ones they keep.
        optional = {
            name
            for name in wanted.keys() ^ given.keys()
            if _OUTPUT_NORM.match(name) or (name == _POSITIONS and name in wanted)
        }
        fresh = [name for name in wanted if name in optional]
        given = {name: value for name, value in given.items() if name not in optional}
        wanted = {name: value for name, value in wanted.items() if name not in optional}
        if mismatch := describe_mismatch(wanted, given):
            raise InputError(
                f"{source} does not fit this SwinBackbone; {mismatch}. Give weights of the same "
                "width, depths, window and input channels, or change those arguments."
            )
        self.load_state_dict(given, strict=False)
        layers = some_of(dict.fromkeys(name.split(".")[0] for name in fresh)) or "nothing"
        print_log(f"Loaded {len(given)} tensors from {source}; left fresh: {layers}.", "current")

    def convert_in_place(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Rewrite the entries under `prefix` into this module's layout."""
        given = under_prefix(state_dict, prefix)
        for name in given:
            del state_dict[prefix + name]
        state_dict.update({prefix + name: value for name, value in self._adapted(given).items()})

    def _adapted(self, weights: Weights) -> Weights:
        weights = to_own_layout(weights)
        if self.spec.use_abs_pos_embed and _POSITIONS in weights:
            _, channels, rows, columns = self.absolute_pos_embed.shape
            # mmdet keeps a flat list of positions, whose grid only the model knows.
            if weights[_POSITIONS].shape == (1, rows * columns, channels):
                weights[_POSITIONS] = weights[_POSITIONS].mT.unflatten(2, (rows, columns))
        return weights

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # The one method that both torch's and mmengine's loaders call, on their own copy.
        self.convert_in_place(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, list | tuple | range) else (values,)


def _as_pair(sides: Any) -> Any:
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
            raise InputError(f"pretrained={pretrained!r}: must be a path or hf://owner/name.")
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
