"""mmdet's batch as a few padded tensors. The data workers pack it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.ops.windows import pad_amount

from mmdet.structures.bbox import HorizontalBoxes, get_box_tensor
from mmdet.structures.mask import BitmapMasks

PACKED = "packed"  # its key in mmdet's batch
_LEAST_ROOM, _ROOM_FACTOR = 128, 4  # for objects; few sizes mean few shapes


class PackedImages(NamedTuple):
    """A batch of B images to predict on. A size is a width and a height."""

    pixels: Tensor  # [B, C, H, W], as loaded, and padded as mmdet pads them
    pixel_sizes: Tensor  # [B, 2]: what each image fills of `pixels`
    image_sizes: Tensor  # [B, 2]: mmdet's `img_shape`, to which boxes are clipped

    def to(self, device: torch.device) -> "PackedImages":
        return PackedImages(*(tensor.to(device, non_blocking=True) for tensor in self))


def pack_images(batch: dict[str, Any], divisor: int) -> PackedImages:
    images = batch["inputs"]
    sides = [image.shape[1:] for image in images]
    height, width = (
        side + pad_amount(side, divisor) for side in map(max, zip(*sides, strict=True))
    )
    dtype = reduce(torch.promote_types, (image.dtype for image in images))
    # An image that is still laid out as it was decoded stays so, for the device to reorder.
    layout = torch.channels_last if images[0].stride(0) == 1 else torch.contiguous_format
    shape = (len(images), len(images[0]), height, width)
    pixels = torch.empty(shape, dtype=dtype, memory_format=layout)
    for padded, image, (rows, columns) in zip(pixels, images, sides, strict=True):
        padded[:, :rows, :columns] = image
        if (rows, columns) != (height, width):
            padded[:, rows:], padded[:, :rows, columns:] = 0, 0
    shapes = [sample.img_shape[:2] for sample in batch["data_samples"]]
    return PackedImages(pixels, *map(_widths_first, (sides, shapes)))


def _widths_first(shapes: Sequence[Sequence[int]]) -> Tensor:
    return torch.tensor([(width, height) for height, width in shapes], dtype=torch.float32)


class PackedBatch(NamedTuple):
    """A batch of B images to train on, with room for G objects in each."""

    pixels: Tensor  # these three are those of `PackedImages`
    pixel_sizes: Tensor
    image_sizes: Tensor
    padded_sizes: Tensor  # [B, 2]: mmdet's `pad_shape`, beyond which no anchor counts
    mask_sizes: Tensor  # [B, 2]: that of the whole masks
    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # [B, G], and -1 for padding
    has_mask: Tensor  # [B, G]; false for an object that was labelled with a box alone
    crops: Tensor  # [B, G, 5]: each mask's first byte, left, top, width and height
    masks: Tensor  # [bytes]: the crops, one after another. Its length is no part of the shape.

    def to(self, device: torch.device) -> "PackedBatch":
        return PackedBatch(*(tensor.to(device, non_blocking=True) for tensor in self))

    def pinned(self) -> "PackedBatch":
        return PackedBatch(*(tensor.pin_memory() for tensor in self))


class Packer(NamedTuple):
    """Packs batches for one model."""

    divisor: int  # of the padded sides
    pads_masks: bool
    with_masks: bool

    @classmethod
    def of(cls, model: Any) -> "Packer":
        preprocessor = model.data_preprocessor
        return cls(preprocessor.pad_size_divisor, preprocessor.pad_mask, model.roi_head.with_mask)

    def obstacle(self, batch: Any) -> str | None:
        """Return what keeps this batch from being packed, if anything."""
        images = batch.get("inputs") if isinstance(batch, dict) else None
        if images is None or not all(isinstance(i, Tensor) and i.ndim == 3 for i in images):
            return "a batch that is no list of images"
        for sample in batch["data_samples"]:
            truth = sample.get("gt_instances")
            if truth is None or not isinstance(truth.get("bboxes"), Tensor | HorizontalBoxes):
                return "a sample that has no upright boxes"
            if self.with_masks and not isinstance(truth.get("masks"), BitmapMasks):
                return "masks that are not bitmaps (poly2mask=False)"
        return None

    def pack(self, batch: dict[str, Any]) -> PackedBatch:
        images = pack_images(batch, self.divisor)
        truths = [sample.gt_instances for sample in batch["data_samples"]]
        padded_sizes = (images.pixel_sizes / self.divisor).ceil() * self.divisor
        mask_shapes = [tuple(images.pixels.shape[2:])] * len(truths)
        if self.with_masks and not self.pads_masks:
            mask_shapes = [(truth.masks.height, truth.masks.width) for truth in truths]

        room = _LEAST_ROOM
        while room < max(map(len, truths)):
            room *= _ROOM_FACTOR
        boxes, labels = torch.zeros(len(truths), room, 4), torch.full((len(truths), room), -1)
        has_mask = torch.ones_like(labels, dtype=torch.bool)
        for n, truth in enumerate(truths):
            boxes[n, : len(truth)] = get_box_tensor(truth.bboxes)
            labels[n, : len(truth)] = truth.labels
            has_mask[n, : len(truth)] = truth.get("has_mask", True)
        masks = _cropped([truth.masks.masks if self.with_masks else () for truth in truths], room)
        sizes = padded_sizes, _widths_first(mask_shapes)
        return PackedBatch(*images, *sizes, boxes, labels, has_mask, *masks)


def _cropped(masks: Sequence[Sequence[np.ndarray]], room: int) -> tuple[Tensor, Tensor]:
    """Return the `crops` and the `masks` of a batch, from each image's whole masks."""
    crops = np.zeros((len(masks), room, 5), np.int64)
    parts, length = [np.zeros(1, bool)], 1  # so that the tensor is never empty
    for rows, of_image in zip(crops, masks, strict=True):
        for row, mask in zip(rows, of_image, strict=False):
            crop = CroppedMask.of(mask)
            row[:] = length, crop.left, crop.top, *crop.pixels.shape[::-1]
            parts.append(crop.pixels.ravel())
            length += crop.pixels.size
    return torch.from_numpy(crops), torch.from_numpy(np.concatenate(parts).view(np.uint8))


@dataclass(frozen=True)
class PackingCollate:
    """A loader's `collate_fn` that adds the packed batch to mmdet's, which hooks still get.

    The images and masks of mmdet's batch then refer to the packed ones, so that a worker sends
    nothing twice.
    """

    collate: Callable[[list[Any]], Any]
    packer: Packer

    def __call__(self, samples: list[Any]) -> Any:
        batch = self.collate(samples)
        if self.packer.obstacle(batch):
            return batch
        packed, views = self.packer.pack(batch), []
        for n, sample in enumerate(batch["data_samples"]):
            _, height, width = batch["inputs"][n].shape
            views.append(packed.pixels[n, :, :height, :width])
            if self.packer.with_masks:
                whole = sample.gt_instances.masks
                crops = packed.crops[n, : len(whole)].tolist()
                sample.gt_instances.masks = _PackedMasks(packed.masks, crops, whole)
        return batch | {"inputs": views, PACKED: packed}


class _PackedMasks(BitmapMasks):
    """An image's masks, which are drawn whole only if something reads them."""

    def __init__(self, packed: Tensor, crops: list[list[int]], like: BitmapMasks) -> None:
        self._packed, self._crops, self.height, self.width = packed, crops, like.height, like.width

    def __len__(self) -> int:
        return len(self._crops)

    @cached_property
    def masks(self) -> np.ndarray:
        masks = np.zeros((len(self), self.height, self.width), np.uint8)
        for mask, (first, left, top, width, height) in zip(masks, self._crops, strict=True):
            crop = self._packed[first : first + width * height].view(height, width)
            mask[top : top + height, left : left + width] = crop.numpy()
        return masks
