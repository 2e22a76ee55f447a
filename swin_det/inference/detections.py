"""The objects found in one image."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.objects import Annotation, Detection
from swin_det.data.values import Id
from swin_det.errors import InputError, printable, some_of
from swin_det.inference.pixels import ImageLike, PixelReader, for_drawing

_PRINTED = 5


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """The N objects that were found in one image, with the highest score first.

    Coordinates are in the pixels of the upright image. `len` gives N. Indexing with a number, a
    slice, or an array of numbers or bools gives `Detections` of those objects.

    Attributes:
        boxes: The left, top, right and bottom of each object, as float32 `[N, 4]`.
        scores: The scores from 0 to 1, as float32 `[N]`.
        labels: Indices into `Detector.classes`, as int64 `[N]`.
        class_names: The name of each object's class.
        size: The image's height and width.
        patches: Each mask cropped to its extent, with `pixels`, `left` and `top`, which takes less
            memory than `masks`. It is `None` if the model has no masks.
        path: The image's file, if it came from one.
        frame: The frame's number in a video, from 0.

    Example:
        >>> found = detector.predict("photo.jpg")
        >>> sure = found[found.scores > 0.7]
        >>> sure.draw("photo.jpg").save("sure.jpg")
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    class_names: list[str]
    size: tuple[int, int]
    patches: list[CroppedMask] | None
    path: Path | None = None
    frame: int | None = None
    _reader: PixelReader = PixelReader()  # so that `draw` sees the image as the model did  # noqa: RUF009

    @classmethod
    def of(
        cls,
        found: Sequence[Detection],
        classes: Sequence[str],
        size: tuple[int, int],
        has_masks: bool,
    ) -> "Detections":
        """Gather single objects into `Detections`.

        Args:
            found: For each object, its box, score, label, and cropped mask or `None`.
            classes: The class names that the labels index.
            size: The image's height and width.
            has_masks: Whether the model predicts masks.
        """
        rows = sorted((Detection(*item) for item in found), key=lambda item: -item.score)
        return cls(
            boxes=np.array([item.box for item in rows], np.float32).reshape(-1, 4),
            scores=np.array([item.score for item in rows], np.float32),
            labels=np.array([item.label for item in rows], np.int64),
            class_names=[classes[item.label] for item in rows],
            size=(int(size[0]), int(size[1])),
            patches=[item.mask for item in rows if item.mask] if has_masks else None,
        )

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Any) -> "Detections":
        """As in numpy, except that a single number gives `Detections` of one object."""
        index = index.cpu().numpy() if hasattr(index, "cpu") else index
        if isinstance(index, bool | str) or (rows := np.arange(len(self))[index]).ndim > 1:
            raise IndexError(
                f"Detections take a number, a slice, or an array of numbers or of bools, not "
                f"{index!r}. For classes, use found[np.isin(found.class_names, ['cat'])]."
            )
        rows = np.atleast_1d(rows)
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            labels=self.labels[rows],
            class_names=[self.class_names[row] for row in rows],
            patches=self.patches and [self.patches[row] for row in rows],
        )

    def counts(self) -> dict[str, int]:
        """Return the number of objects of each class that has any, the most frequent first."""
        return dict(Counter(self.class_names).most_common())

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as plain values, which `json.dumps` takes.

        Returns:
            `boxes`, `scores`, `labels`, `class_names`, `size`, `path` and `frame`, and `masks`: for
            each object, COCO's compressed RLE with `size` and `counts`, or `None` for a model
            without masks.
        """
        return dict(
            boxes=self.boxes.tolist(),
            scores=self.scores.tolist(),
            labels=self.labels.tolist(),
            class_names=list(self.class_names),
            masks=None
            if self.patches is None
            else [each.to_rle(*self.size) for each in self.patches],
            size=list(self.size),
            path=self.path and str(self.path),
            frame=self.frame,
        )

    def draw(self, image: ImageLike, *, bgr: bool = False) -> Image.Image:
        """Draw the objects over the image that they were found in.

        Args:
            image: That image, in any form that `Detector.predict` takes.
            bgr: Whether an array or a tensor is in OpenCV's channel order.

        Returns:
            A new RGB picture.
        """
        from swin_det.reporting.overlay import Shape, draw_shapes  # matplotlib is slow to import

        pixels = for_drawing(self._reader.read(image, bgr))
        if pixels.shape[:2] != tuple(self.size):
            sizes = ("{1}x{0}".format(*size) for size in (self.size, pixels.shape))
            raise InputError("These objects are of a {} image, and this one is {}.".format(*sizes))
        boxes, masks = self.boxes.tolist(), self.patches or repeat(None)
        notes = (f"{score:.2f}" for score in self.scores)
        return draw_shapes(
            pixels, map(Shape, boxes, self.labels.tolist(), self.class_names, notes, masks)
        )

    def __repr__(self) -> str:
        counts = some_of(f"{count} {name}" for name, count in self.counts().items()) or "nothing"
        masks = "" if self.patches is None else ", with masks"
        lines = [f"Detections in {self.size[1]}x{self.size[0]} pixels{masks}: {counts}"]
        for name, score, box in zip(
            self.class_names[:_PRINTED], self.scores, self.boxes, strict=False
        ):
            lines.append(f"  {score:.2f} {name} {[round(side) for side in box.tolist()]}")
        if len(self) > _PRINTED:
            lines.append(f"  and {len(self) - _PRINTED} more")
        return "\n".join(map(printable, lines))

    @cached_property
    def masks(self) -> np.ndarray | None:
        """The masks as bool `[N, height, width]`, or `None` if the model has no masks."""
        if self.patches is None:
            return None
        masks = np.zeros((len(self), *self.size), bool)
        for mask, cropped in zip(masks, self.patches, strict=True):
            left, top, right, bottom = cropped.box
            mask[top:bottom, left:right] = cropped.pixels
        return masks


def rows_of(found: Detections) -> list[Detection]:
    masks = found.patches or repeat(None)
    return list(map(Detection, found.boxes, found.scores.tolist(), found.labels.tolist(), masks))


def clipped(found: Detections) -> Detections:
    """Return them with their boxes cut to the image. Some heads' reach beyond it."""
    return replace(found, boxes=found.boxes.clip(0, np.array(found.size[::-1] * 2, np.float32)))


def annotations_of(found: Detections, image_id: Id, category_ids: Sequence[Id]) -> list[Annotation]:
    """Return them in COCO's terms, with their masks as RLE."""
    items = []
    for box, score, label, mask in rows_of(found):
        left, top, right, bottom = box.tolist()
        shape = [left, top, right - left, bottom - top], mask and mask.to_rle(*found.size)
        items.append(Annotation(image_id, category_ids[label], *shape, score=score))
    return items
