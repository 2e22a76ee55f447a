"""Each library's Swin, with random weights, as a module from images to four feature maps."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple

from torch import Tensor, nn

from swin_det.models.spec import ARCHS, SwinSpec
from swin_det.models.trunk import SwinTrunk

_DROP_PATH_RATE = 0.1  # the default of ours and of mmdet's
_STAGES = (0, 1, 2, 3)


class Shape(NamedTuple):
    embed_dims: int
    depths: tuple[int, ...]
    num_heads: tuple[int, ...]
    window: int
    version: int = 1


TINY, BASE_12 = Shape(**ARCHS["tiny"], window=7), Shape(**ARCHS["base"], window=12)


V2_TINY = TINY._replace(window=8, version=2)


class _Features(nn.Module):
    def __init__(self, model: nn.Module, run: Callable[[Any, Tensor], Sequence[Tensor]]) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, images: Tensor) -> Sequence[Tensor]:
        return self.run(self.model, images)


def ours(shape: Shape, attention: str = "auto") -> SwinTrunk:
    window = (shape.window, shape.window)
    spec = SwinSpec(*shape[:3], (4, 2, 2, 2), _STAGES, window_size=window, attention=attention)
    return SwinTrunk(replace(spec, version=shape.version, pretrained_window_sizes=(window,) * 4))


def _mmdet(shape: Shape) -> nn.Module:
    from mmdet.models.backbones import SwinTransformer

    width, depths, heads, window, _ = shape
    return SwinTransformer(embed_dims=width, depths=depths, num_heads=heads, window_size=window)


def _torchvision(shape: Shape) -> nn.Module:
    from torchvision.models import SwinTransformer
    from torchvision.models.swin_transformer import PatchMergingV2, SwinTransformerBlockV2

    def run(features: nn.Sequential, maps: Tensor) -> list[Tensor]:
        return [maps := features[2 * stage : 2 * stage + 2](maps) for stage in _STAGES]

    width, depths, heads, window, _ = shape
    v2 = dict(block=SwinTransformerBlockV2, downsample_layer=PatchMergingV2)
    model = SwinTransformer(
        *([4, 4], width, depths, heads, [window, window]),
        stochastic_depth_prob=_DROP_PATH_RATE,
        **v2 if shape.version == 2 else {},
    )
    return _Features(model.features, run)


def _timm(shape: Shape) -> nn.Module:
    from timm.models import SwinTransformer, SwinTransformerV2

    model = (SwinTransformerV2 if shape.version == 2 else SwinTransformer)(
        embed_dim=shape.embed_dims,
        depths=shape.depths,
        num_heads=shape.num_heads,
        window_size=shape.window,
        drop_path_rate=_DROP_PATH_RATE,
        strict_img_size=False,
        always_partition=True,
    )
    return _Features(model, lambda m, x: m.forward_intermediates(x, intermediates_only=True))


def _transformers(shape: Shape) -> nn.Module:
    from transformers import SwinBackbone, SwinConfig, Swinv2Backbone, Swinv2Config

    options = dict(
        embed_dim=shape.embed_dims,
        depths=list(shape.depths),
        num_heads=list(shape.num_heads),
        window_size=shape.window,
        drop_path_rate=_DROP_PATH_RATE,
        out_indices=[stage + 1 for stage in _STAGES],
    )
    model: nn.Module
    if shape.version == 2:  # at its default size, the last stage would shrink its window
        model = Swinv2Backbone(Swinv2Config.from_dict(options | dict(image_size=1024)))
    else:
        model = SwinBackbone(SwinConfig.from_dict(options))
    return _Features(model, lambda m, x: m(x).feature_maps)


def _compiled_mmdet(shape: Shape) -> nn.Module:
    model = _mmdet(shape)
    model.compile()
    return model


BUILDERS: dict[str, Callable[[Shape], nn.Module]] = {
    "mmdet": _mmdet,
    "torchvision": _torchvision,
    "timm": _timm,
    "transformers": _transformers,
    "mmdet-compiled": _compiled_mmdet,
    "reference": lambda shape: ours(shape, "reference"),
}


def installed() -> list[str]:
    """Without mmdet, our reference back end stands in for it: it takes the same steps."""
    libraries = [name for name in ("torchvision", "timm", "transformers") if find_spec(name)]
    return ["mmdet" if find_spec("mmdet") else "reference", *libraries]
