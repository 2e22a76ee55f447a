"""Training on crops of large images. The labels are cut before any mask is drawn."""

from typing import Any

import cv2
import numpy as np
from pycocotools import mask as rle

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.masks import to_rle
from swin_det.data.geometry.tiles import training_crops

Info = dict[str, Any]  # mmdet's description of a sample

_MIN_FRACTION = 0.2  # of an object's box or of the crop, for a part that is cut off to be labelled


def as_crops(info: Info, side: int) -> list[Info]:
    """Return an image's samples, each with the labels that it may show."""
    height, width, items = info["height"], info["width"], info["instances"]
    for item in items:
        if isinstance(item.get("mask"), dict):
            item["mask"] = CroppedMask.decode(item["mask"], height, width)
        item["thickness"] = _thickness(item)
    boxes = np.reshape([item["bbox"] for item in items], (-1, 4))
    return [
        info
        | dict(instances=[items[n] for n in crop.objects], tiles=crop.tiles, jitter=crop.jitter)
        for crop in training_crops(height, width, boxes, side)
    ]


def _thickness(item: Info) -> float:
    """Return an object's area over its length, in pixels."""
    sides = np.subtract(item["bbox"][2:], item["bbox"][:2])
    area = sides.prod()
    if isinstance(mask := item.get("mask"), CroppedMask):
        area = mask.pixels.sum()
    elif mask:
        area = sum(cv2.contourArea(np.float32(part).reshape(-1, 2)) for part in mask)
    return float(area / max(np.hypot(*sides), 1))


def choose_crop(info: Info) -> None:
    """Cut the labels in place, and leave `crop` for the step that loads the image."""
    tiles, jitter = info.pop("tiles"), info.pop("jitter")
    tile = np.array(tiles[np.random.randint(len(tiles))])
    size = tile[2:] - tile[:2]
    moved = tile[:2] + np.random.randint(-jitter, jitter + 1, 2)
    corner = moved.clip(0, (info["width"], info["height"]) - size)
    info["crop"] = crop = (*corner.tolist(), *(corner + size).tolist())
    info["width"], info["height"] = size.tolist()
    info["instances"] = [item for item in info["instances"] if _cut(item, crop)]


def _cut(item: Info, crop: tuple[int, int, int, int]) -> bool:
    """Cut a label to the crop, and return whether enough of it is left."""
    width, height = crop[2] - crop[0], crop[3] - crop[1]
    whole = np.subtract(item["bbox"], crop[:2] * 2)
    box = whole.clip(0, (width, height) * 2)
    if isinstance(mask := item.get("mask"), CroppedMask):
        item["mask"] = mask.cut_to(*crop).to_rle(height, width)
    elif mask:
        item["mask"] = [(np.reshape(part, (-1, 2)) - crop[:2]).ravel().tolist() for part in mask]
    area = (box[2:] - box[:2]).prod()
    if mask and (box != whole).any():  # what is left may not fill the rest of its box
        part = to_rle(item["mask"], height, width)
        box, area = rle.toBbox(part).reshape(2, 2).cumsum(0).ravel(), rle.area(part)
    item["bbox"], sides = box.tolist(), box[2:] - box[:2]
    is_much = sides.prod() >= _MIN_FRACTION * min((whole[2:] - whole[:2]).prod(), width * height)
    # Any stretch of a cable shows a cable, however little of it that is.
    is_a_stretch = area >= item.pop("thickness") ** 2
    return sides.min() >= 1 and (is_much or is_a_stretch)
