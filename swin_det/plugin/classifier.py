"""The Swin image classifier."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from swin_det.errors import InputError
from swin_det.models.block import WindowAttention
from swin_det.plugin.backbone import SwinBackbone


class SwinClassifier(SwinBackbone):
    """The Swin image classifier.

    It loads `pretrained` when it is built. Unlike the backbone, it does not shift a map that is no
    larger than the window, which is how the official classifier works.

    Args:
        num_classes: The number of outputs.
        **options: The arguments of `SwinBackbone`, apart from `out_indices` and
            `prune_unused_stages`.

    Example:
        >>> model = SwinClassifier(pretrained="hf://microsoft/swin-tiny-patch4-window7-224")
        >>> model.eval()(torch.randn(1, 3, 224, 224)).shape
        torch.Size([1, 1000])
    """

    def __init__(self, num_classes: int = 1000, **options: Any) -> None:
        if not isinstance(num_classes, int) or num_classes < 1:
            raise InputError(f"num_classes={num_classes!r}: must be a positive integer.")
        if options.get("prune_unused_stages"):
            raise InputError("prune_unused_stages=True: a classifier uses every stage.")
        super().__init__(out_indices=(0,), **options)
        del self.norm0
        self.norm = self.spec.make_norm(self.spec.widths[-1])
        self.head = nn.Linear(self.spec.widths[-1], num_classes)
        for module in self.modules():
            if isinstance(module, WindowAttention):
                module.shifts_small_maps = False
        if self.init_cfg is not None:
            self.init_weights()

    def idle_modules(self) -> Iterator[nn.Module]:
        return iter(())

    def forward(self, images: Tensor) -> Tensor:  # type: ignore[override]
        """Classify a batch of images.

        Args:
            images: Normalised images `[B, in_channels, H, W]`.

        Returns:
            The logits `[B, num_classes]`.
        """
        maps = self._last_stage_output(images)
        return self.head(self.norm(maps).mean((1, 2)))
