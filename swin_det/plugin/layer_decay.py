"""Learning rates that fall from the heads down to the patch embedding."""

from typing import Any

from mmengine.optim import DefaultOptimWrapperConstructor
from torch import nn

from swin_det.errors import InputError
from swin_det.plugin.loading import backbones_of

from mmdet.registry import OPTIM_WRAPPER_CONSTRUCTORS


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class SwinLayerDecay(DefaultOptimWrapperConstructor):
    """Multiplies each weight's rate by `paramwise_cfg.decay_rate` once for each depth above its
    own; see `SwinBackbone.get_layer_depth`. mmengine's other `paramwise_cfg` options apply too."""

    def __init__(self, optim_wrapper_cfg: dict[str, Any], paramwise_cfg: Any = None) -> None:
        super().__init__(optim_wrapper_cfg, paramwise_cfg)
        self._rate: Any = self.paramwise_cfg.get("decay_rate")
        if not (isinstance(self._rate, int | float) and 0 < self._rate <= 1):
            raise InputError("SwinLayerDecay needs a paramwise_cfg.decay_rate above 0 and up to 1.")
        if (
            self.paramwise_cfg.get("decay_type", "layer_wise") != "layer_wise"
            or "num_layers" in self.paramwise_cfg
        ):
            raise InputError(
                "SwinLayerDecay counts the backbone's blocks itself. Remove paramwise_cfg's "
                "decay_type and num_layers."
            )

    def add_params(
        self, params: list[Any], module: nn.Module, prefix: str = "", *others: Any, **options: Any
    ) -> None:
        super().add_params(params, module, prefix, *others, **options)
        if prefix:  # mmengine calls this for each submodule too
            return
        if not (backbones := backbones_of(module)):
            raise InputError("SwinLayerDecay needs a model with a SwinBackbone.")
        factors = {}
        for backbone in backbones.values():
            for name, weight in backbone.named_parameters():
                depth, count = backbone.get_layer_depth(name)
                factors[weight] = self._rate ** (count - 1 - depth)
        for group in params:
            (weight,) = group["params"]
            group["lr"] = group.get("lr", self.base_lr) * factors.get(weight, 1)
