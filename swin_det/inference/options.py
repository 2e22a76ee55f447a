"""What a user asks of one prediction."""

import warnings
from collections.abc import Sequence, Sized
from dataclasses import dataclass

from swin_det.data import tiles
from swin_det.errors import InputError


class CapWarning(UserWarning):
    pass


@dataclass(frozen=True)
class Options:
    score: float
    tile: int | None = None
    batch_size: int = 1
    max_detections: int | None = None
    nms_iou: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.score, str) or not 0 <= self.score <= 1:
            raise InputError(f"The minimum score is from 0 to 1, or 'auto', not {self.score!r}.")
        if self.nms_iou is not None and not 0 <= self.nms_iou <= 1:
            raise InputError(f"The IoU for NMS is from 0 to 1, not {self.nms_iou}.")
        if self.tile:
            tiles.check_side(self.tile)
        if self.batch_size < 1:
            raise InputError(f"The batch size is 1 or more, not {self.batch_size}.")


def warn_of_cap(found: Sequence[Sized], cap: int | None, remedy: str) -> None:
    if cap and any(len(items) >= cap for items in found):
        warnings.warn(f"An image reached {cap} detections, {remedy}.", CapWarning, stacklevel=3)
