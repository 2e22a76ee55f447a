"""Resize an image as transformers' image processors do."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from swin_det.errors import InputError
from swin_det.ops.windows import pad_amount

from mmdet.datasets.transforms import Resize
from mmdet.registry import TRANSFORMS


@TRANSFORMS.register_module()
class AntialiasedResize(Resize):
    """It rounds a fitted side down, and then stretches both to multiples of `size_divisor`."""

    def __init__(self, *arguments: Any, size_divisor: int = 1, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.size_divisor = size_divisor

    def _resize_img(self, results: dict[str, Any]) -> None:
        (height, width), scale = results["img"].shape[:2], results["scale"]
        size = _fitted(height, width, scale) if self.keep_ratio else scale[::-1]
        if not min(size):
            raise InputError(f"A {width}x{height} image is too thin. Use --tile.")
        size = tuple(side + pad_amount(side, self.size_divisor) for side in size)
        pixels = torch.from_numpy(np.ascontiguousarray(results["img"])).permute(2, 0, 1)[None]
        resized = F.interpolate(pixels, size, mode=self.interpolation, antialias=True)
        results["img"], results["img_shape"] = resized[0].permute(1, 2, 0).numpy(), size
        results.update(scale_factor=(size[1] / width, size[0] / height), keep_ratio=self.keep_ratio)


def _fitted(height: int, width: int, scale: tuple[int, int]) -> tuple[int, int]:
    short, long = sorted((height, width))
    exact: float = min(scale)
    if long / short * exact > max(scale):
        exact = max(scale) * short / long
    sides = (short, long) if round(exact) == short else (round(exact), int(exact * long / short))
    return sides if height <= width else sides[::-1]
