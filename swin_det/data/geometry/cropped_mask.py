"""A mask that is cropped to its extent."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from swin_det.data.geometry.masks import Mask, runs_of, to_rle


class CroppedMask(NamedTuple):
    """The part of a mask that is not empty, so that a large image's masks stay small."""

    pixels: np.ndarray  # [h, w] bool
    left: int
    top: int

    @classmethod
    def of(cls, mask: np.ndarray, left: int = 0, top: int = 0) -> "CroppedMask":
        (rows,), (columns,) = np.nonzero(mask.any(1)), np.nonzero(mask.any(0))
        if not rows.size:
            return cls(np.zeros((0, 0), bool), 0, 0)
        pixels = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].astype(bool)
        return cls(pixels, left + int(columns[0]), top + int(rows[0]))

    @classmethod
    def decode(cls, mask: Mask, height: int, width: int) -> "CroppedMask":
        """Only the columns that the mask touches are drawn."""
        edges = runs_of(to_rle(mask, height, width)).cumsum()
        edges = edges[: len(edges) // 2 * 2]  # where each run of the object starts and ends
        if not edges.size:
            return cls.of(np.zeros((0, 0), bool))
        left, right = int(edges[0] // height), -int(-edges[-1] // height)
        runs = np.diff(edges, prepend=left * height, append=right * height)
        columns = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(-1, height)
        return cls.of(columns.T, left)

    def cut_to(self, left: int, top: int, right: int, bottom: int) -> "CroppedMask":
        """The part in a region, counted from that region's corner."""
        x, y, far_x, far_y = np.clip(self.box, (left, top) * 2, (right, bottom) * 2).tolist()
        return CroppedMask.of(self.within(x, y, far_x, far_y), x - left, y - top)

    @property
    def box(self) -> tuple[int, int, int, int]:
        height, width = self.pixels.shape
        return self.left, self.top, self.left + width, self.top + height

    def within(self, left: int, top: int, right: int, bottom: int) -> np.ndarray:
        """The mask in a region of the image: [bottom - top, right - left]."""
        region = np.zeros((bottom - top, right - left), bool)
        x, y = self.left - left, self.top - top
        height, width = self.pixels.shape
        target = region[max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)]
        target[:] = self.pixels[max(-y, 0) :, max(-x, 0) :][: target.shape[0], : target.shape[1]]
        return region

    def scaled(self, across: float, down: float) -> "CroppedMask":
        if across == down == 1 or not self.pixels.size:
            return self
        left, top, right, bottom = (
            np.multiply(self.box, [across, down] * 2).round().astype(int).tolist()
        )
        size = (max(right - left, 1), max(bottom - top, 1))
        grey = Image.fromarray(self.pixels.astype(np.uint8) * np.uint8(255))
        return CroppedMask(
            np.asarray(grey.resize(size, Image.Resampling.BILINEAR)) > 127, left, top
        )

    def to_rle(self, height: int, width: int) -> dict[str, Any]:
        """COCO's runs go down the columns of the whole image."""
        step = len(self.pixels) + 1  # a zero follows each column, and one comes first
        cells = np.zeros(self.pixels.shape[1] * step + 1, bool)
        cells[1:].reshape(-1, step)[:, :-1] = self.pixels.T
        changes = (cells[1:] != cells[:-1]).nonzero()[0]
        edges = changes + changes // step * (height - step) + (self.left * height + self.top)
        if len(self.pixels) == height:  # a run may then go on in the next column
            edges, uses = np.unique(edges, return_counts=True)
            edges = edges[uses == 1]
        bounds = np.concatenate([[0], edges[edges < height * width], [height * width]])
        runs = (bounds[1:] - bounds[:-1]).tolist()
        encoded = rle.frPyObjects(dict(size=[height, width], counts=runs), height, width)
        return dict(size=[height, width], counts=encoded["counts"].decode())
