"""The objects found in one image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from swin_det.data.patches import Patch
from swin_det.data.tiles import Instance


@dataclass(frozen=True, eq=False)
class Detections:
    """N objects, the best score first, in the pixels of the upright image."""

    boxes: np.ndarray  # [N, 4] float32: left, top, right, bottom
    scores: np.ndarray  # [N] float32
    labels: np.ndarray  # [N] int64: indices into `Detector.classes`
    class_names: list[str]  # [N]
    size: tuple[int, int]  # the image's height and width
    patches: list[Patch] | None  # the masks, each cut to its extent; None if the model has none

    @classmethod
    def of(
        cls,
        found: Sequence[Instance],
        classes: Sequence[str],
        size: tuple[int, int],
        has_masks: bool,
    ) -> "Detections":
        found = sorted(found, key=lambda item: -item.score)
        return cls(
            boxes=np.array([item.box for item in found], np.float32).reshape(-1, 4),
            scores=np.array([item.score for item in found], np.float32),
            labels=np.array([item.label for item in found], np.int64),
            class_names=[classes[item.label] for item in found],
            size=size,
            patches=[item.patch for item in found if item.patch] if has_masks else None,
        )

    def __len__(self) -> int:
        return len(self.scores)

    @cached_property
    def masks(self) -> np.ndarray | None:
        """[N, height, width] bool, or None if the model has no masks."""
        if self.patches is None:
            return None
        masks = np.zeros((len(self), *self.size), bool)
        for mask, patch in zip(masks, self.patches, strict=True):
            left, top, right, bottom = patch.box
            mask[top:bottom, left:right] = patch.pixels
        return masks
