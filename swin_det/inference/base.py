"""What every predictor takes and gives, and the one that covers an image with tiles."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol, TypeVar

import numpy as np

from swin_det.choices import RunRecord
from swin_det.data.geometry import seams, tiles
from swin_det.data.geometry.objects import Detection
from swin_det.data.values import Id
from swin_det.errors import InputError
from swin_det.inference.detections import Detections, clipped, rows_of
from swin_det.inference.pixels import PixelReader
from swin_det.prompts import Prompt

Item = TypeVar("Item")


class LimitWarning(UserWarning):
    pass


class NotANumberWarning(UserWarning):
    pass


@dataclass(frozen=True)
class Options:
    """What is asked of one prediction. None stands for the model's own setting."""

    score: float | None = None  # the lowest to keep
    max_detections: int | None = None
    nms_iou: float | None = None
    batch_size: int = 1
    warns_of_limit: bool = True
    proposals: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.score, str) or not 0 <= (self.score or 0) <= 1:
            raise InputError(f"The minimum score is from 0 to 1, or 'auto', not {self.score!r}.")
        if not 0 <= (self.nms_iou or 0) <= 1:
            raise InputError(f"The IoU for NMS is from 0 to 1, not {self.nms_iou}.")
        if self.batch_size < 1:
            raise InputError(f"The batch size is 1 or more, not {self.batch_size}.")


class Predictor(Protocol):
    classes: tuple[str, ...]
    has_masks: bool
    nms_iou: float | None  # of the model's own NMS, if it has one

    def check(self, options: Options) -> None:
        """Raise `InputError` for options that this model cannot take."""

    def predict(self, images: Sequence[np.ndarray], options: Options) -> list[Detections]:
        """Find the objects in each image, which is as `PixelReader.read` gives it."""


class LoadedPredictor(Predictor, Protocol):
    """A checkpoint or an exported file, with what it knows of its training."""

    reader: PixelReader
    category_ids: tuple[Id, ...]  # of the training data, one for each class
    threshold: float | None  # the score that validation chose
    record: RunRecord
    device_type: str

    def augmented(self) -> Predictor:
        """Return it with test-time augmentation."""

    def prompted(self, prompt: Prompt) -> "LoadedPredictor":
        """Return it set to find these classes, if it is a text model."""


class TiledPredictor:
    """Runs another predictor on overlapping tiles, and joins what it finds across their seams.
    With `whole_image`, it also runs it once on each image uncut, for objects larger than a tile."""

    def __init__(self, predictor: Predictor, side: int, whole_image: bool = False) -> None:
        tiles.check_side(side)
        self._predictor, self._side, self._whole_image = predictor, side, whole_image
        self.classes, self.has_masks = predictor.classes, predictor.has_masks
        self.nms_iou = predictor.nms_iou

    def check(self, options: Options) -> None:
        self._predictor.check(options)

    def predict(self, images: Sequence[np.ndarray], options: Options) -> list[Detections]:
        return [self._predict_one(image, options) for image in images]

    def _predict_one(self, image: np.ndarray, options: Options) -> Detections:
        height, width = image.shape[:2]
        cover = tiles.cover(height, width, self._side)
        crops = (image[top:bottom, left:right] for left, top, right, bottom in cover)
        in_tiles = [
            rows_of(clipped(found))
            for batch in batched(crops, options.batch_size)
            for found in self._predictor.predict(batch, options)
        ]
        joined = seams.join(cover, in_tiles)
        if self._whole_image and len(cover) > 1:
            (whole,) = self._predictor.predict([image], options)
            joined = seams.with_whole_image(cover, joined, rows_of(clipped(whole)))
        return Detections.of(joined, self.classes, (height, width), self.has_masks)


def finite(found: Sequence[Detection]) -> list[Detection]:
    """Leave out the detections whose box or score is NaN or infinite, with a warning."""
    kept = [item for item in found if np.isfinite([*item.box, item.score]).all()]
    if len(kept) < len(found):
        message = (
            "The model gave boxes or scores that are not numbers, which are left out. Its weights "
            "may be damaged, or its training may have diverged."
        )
        warnings.warn(message, NotANumberWarning, stacklevel=3)
    return kept


def within_limit(
    found: list[Detections], options: Options, limit: int | None, remedy: str
) -> list[Detections]:
    """Keep each image's best detections, and warn if an image may have had more."""
    if options.warns_of_limit and limit and any(len(each) >= limit for each in found):
        warnings.warn(f"An image reached {limit} detections, {remedy}.", LimitWarning, stacklevel=3)
    return [each[:limit] for each in found]


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
