"""Shrink a large training image before its masks are drawn.

mmdet draws each mask at the image's full size, and only then resizes.
"""

from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as rle

from swin_det.data.geometry.masks import to_rle

_MAX_MASK_BYTES = 2**27  # below this, a sample is left exactly as mmdet makes it


def has_large_masks(info: dict[str, Any]) -> bool:
    return len(info["instances"]) * info["height"] * info["width"] > _MAX_MASK_BYTES


def largest_size(pipeline: Any) -> tuple[float, float] | None:
    """The long and the short side that cover every size a pipeline resizes to. None if it never
    resizes, or first crops at the image's own scale."""
    sizes: list[Any] = []
    for step in _steps(pipeline):
        name = getattr(step.get("type"), "__name__", str(step.get("type")))
        if "Crop" in name and not sizes:
            return None
        scales = step.get("scales") or step.get("scale")
        if "Resize" in name and isinstance(scales, list | tuple):
            sizes += list(np.reshape(scales, (-1, 2)) * max(step.get("ratio_range") or [1]))
    return (max(map(max, sizes)), max(map(min, sizes))) if sizes else None


def shrink(info: dict[str, Any], size: tuple[float, float]) -> None:
    """Scale the labels in place, and leave `shrink_to` for the step that loads the image."""
    height, width = info["height"], info["width"]
    factor = max(size[0] / max(height, width), size[1] / min(height, width))
    if factor >= 1:
        return
    info["shrink_to"] = target = (max(round(width * factor), 1), max(round(height * factor), 1))
    factors = np.divide(target, (width, height))
    for item in info["instances"]:
        item["bbox"] = (item["bbox"] * np.tile(factors, 2)).tolist()
        if isinstance(mask := item.get("mask"), list):
            item["mask"] = [(np.reshape(part, (-1, 2)) * factors).ravel().tolist() for part in mask]
        elif mask:
            columns = rle.decode(to_rle(mask, height, width)).T  # RLE is decoded column by column
            small = cv2.resize(columns, target[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
            item["mask"] = rle.encode(small.T)
            item["mask"]["counts"] = item["mask"]["counts"].decode()
    info["width"], info["height"] = target


def _steps(pipeline: Any) -> Iterator[dict[str, Any]]:
    for step in pipeline:
        if isinstance(step, dict):
            yield step
            yield from _steps(step.get("transforms") or ())
        elif isinstance(step, list | tuple):
            yield from _steps(step)
