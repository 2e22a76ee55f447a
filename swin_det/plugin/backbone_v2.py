"""Swin V2, under the arguments of `SwinBackbone`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmengine.logging import print_log

from swin_det.errors import InputError
from swin_det.models.spec import SwinSpec
from swin_det.models.v2 import SwinV2Block
from swin_det.plugin.backbone import SwinBackbone, as_pair
from swin_det.weights.layouts import SwinWeights

from mmdet.registry import MODELS


@MODELS.register_module()
class SwinV2Backbone(SwinBackbone):
    """Swin Transformer V2 as a backbone, with the outputs of `SwinBackbone`.

    Its attention is by cosine, its position bias comes from a small MLP, and its norms follow each
    branch. From random weights those norms start at 1, as in torchvision; the authors start them
    at 0.

    Args:
        window_size: The side of an attention window, or its height and width.
        pretrained_window_sizes: For each stage, the window that its position bias was learnt at.
            No weight's shape reveals it. The default, and a 0, stand for `window_size`. It is
            `(8, 8, 8, 8)` for the `window8_256` weights, `(16, 16, 16, 8)` for `window16_256`, and
            `(12, 12, 12, 6)` for ImageNet-22K weights and those tuned from them.
        pretrain_img_size: The image size that a learned position embedding is made for.
        **options: The other arguments of `SwinBackbone`, apart from `qk_scale`.

    Example:
        >>> backbone = SwinV2Backbone(window_size=16, pretrained_window_sizes=(8, 8, 8, 8))
        >>> [maps.shape[1] for maps in backbone(torch.randn(1, 3, 64, 64))]
        [96, 192, 384, 768]
    """

    block_class = SwinV2Block

    def __init__(
        self,
        *,
        window_size: int | Sequence[int] = 8,
        pretrained_window_sizes: Sequence[int | Sequence[int]] | None = None,
        pretrain_img_size: int | Sequence[int] = 256,
        **options: Any,
    ) -> None:
        if not isinstance(pretrained_window_sizes, list | tuple | None):
            raise InputError(
                f"pretrained_window_sizes={pretrained_window_sizes!r}: give one for each stage."
            )
        self._given_windows = pretrained_window_sizes
        super().__init__(window_size=window_size, pretrain_img_size=pretrain_img_size, **options)

    def _adapted(self, spec: SwinSpec) -> SwinSpec:
        sizes = self._given_windows or [0] * len(spec.depths)
        windows = tuple(as_pair(size or spec.window_size) for size in sizes)
        return replace(spec, version=2, pretrained_window_sizes=windows)

    def start_from(self, found: SwinWeights, source: object) -> None:
        super().start_from(found, source)
        if not found.pretrained_windows:
            own = [window[0] for window in self.spec.pretrained_window_sizes]
            message = f"{source} does not record its windows; pretrained_window_sizes is {own}."
            print_log(message, "current")

    def _require_same_windows(self, found: SwinWeights, source: object) -> None:
        own = [window[0] for window in self.spec.pretrained_window_sizes]
        recorded = list(found.pretrained_windows[: len(own)])
        if recorded != own[: len(recorded)] and self.spec.relative_bias:
            raise InputError(
                f"{source} learnt its position bias at the windows {recorded}, and this model "
                f"assumes {own}. Set pretrained_window_sizes={recorded}."
            )
