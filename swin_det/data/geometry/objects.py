"""The objects in an image: as a label file states them, and as a model finds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.masks import Mask
from swin_det.data.values import Id, Record


@dataclass(slots=True)
class Annotation:
    """A labelled object, in COCO's terms. With a score, it is a record of a COCO results file."""

    image_id: Id
    category_id: Id
    bbox: list[float]  # x, y, width, height
    segmentation: Mask | None = None
    area: float = 0
    iscrowd: int = 0
    score: float = 1.0
    mask_score: float | None = None  # from a model that ranks its masks apart from its boxes
    other_fields: Record | None = None  # the rest of the file's record, such as its id

    def to_coco(self) -> Record:
        """Return the record of an annotation file."""
        return (self.other_fields or {}) | dict(
            image_id=self.image_id,
            category_id=self.category_id,
            bbox=self.bbox,
            segmentation=self.segmentation,
            area=self.area,
            iscrowd=self.iscrowd,
        )


class Detection(NamedTuple):
    """An object that a model found."""

    box: np.ndarray  # [4]: left, top, right, bottom
    score: float
    label: int
    mask: CroppedMask | None


def corners_of(objects: Sequence[Annotation]) -> np.ndarray:
    """Return their boxes as [N, 4]: left, top, right, bottom."""
    return np.reshape([item.bbox for item in objects], (-1, 2, 2)).cumsum(1).reshape(-1, 4)
