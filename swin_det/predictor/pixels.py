"""An image in any of the forms that a user gives, as the pixels that a model was trained on."""

from os import PathLike
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from torch import Tensor

from swin_det.data.media.bit_depth import ValueRange, range_of, to_bytes
from swin_det.data.media.images import ImageError, read_image, three_channels, to_rgb
from swin_det.errors import InputError

ImageLike = str | PathLike[str] | bytes | np.ndarray | Tensor | Image.Image
ENCODED = bytes | bytearray | memoryview
_CHANNELS = (1, 3, 4)


class PixelReader(NamedTuple):
    color_type: str = "color"  # of the pipeline's LoadImageFromFile
    channels: int = 3  # of the backbone
    to_float32: bool = False
    value_range: ValueRange | None = None  # of its training images, if they had over 8 bits

    @property
    def is_raw(self) -> bool:
        """Whether the model takes a file's own channels and values, as OpenCV decodes them."""
        return self.color_type == "unchanged"

    def read(self, image: ImageLike, bgr: bool = False) -> np.ndarray:
        """Return [H, W, 3] RGB bytes or, if `is_raw`, [H, W, channels] of any type, red first.
        `bgr` is the order of an array or a tensor; files and PIL images state their own."""
        if isinstance(image, str | PathLike | ENCODED):
            file = bytes(image) if isinstance(image, ENCODED) else Path(image).expanduser()
            return (
                self._raw_file(file) if self.is_raw else read_image(file, False, self.value_range)
            )
        if isinstance(image, Image.Image):
            try:
                image = np.asarray(image) if self.is_raw else to_rgb(image, False, self.value_range)
            except (OSError, ValueError) as error:
                raise InputError(f"Cannot use the image: {error}.") from error
            bgr = False
        if isinstance(image, Tensor):
            is_planar = image.ndim == 3 and len(image) in _CHANNELS
            image = image.float() if image.is_floating_point() else image  # numpy has no bf16
            image = (image.permute(1, 2, 0) if is_planar else image).numpy(force=True)
        if not isinstance(image, np.ndarray):
            kinds = "a path, a file's bytes, an array, a tensor or a PIL image"
            raise InputError(f"An image is {kinds}, not a {type(image)}.")
        pixels = image[..., None] if image.ndim == 2 else image
        if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS or not image.size:
            shape = list(image.shape)
            raise InputError(f"An image's array is [H, W] or [H, W, 3 or 4], not {shape}.")
        if bgr and pixels.shape[2] > 1:
            pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
        if self.is_raw:
            if reason := self._misfit(pixels):
                raise InputError(f"Cannot use the image: {reason}.")
            return pixels
        is_scaled = self.value_range and image.dtype.kind in "iuf"
        if image.dtype not in (np.uint8, np.uint16) and not is_scaled:
            raise InputError(f"An image's array is uint8 (0 to 255) or uint16, not {image.dtype}.")
        return three_channels(to_bytes(pixels[..., :3], self.value_range))

    def for_pipeline(self, pixels: np.ndarray) -> np.ndarray:
        """Return what `read` gave, as the pipeline's first step would have loaded it."""
        is_grey = self.color_type == "grayscale"
        loaded = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if is_grey else _swap_red_and_blue(pixels)
        return loaded.astype(np.float32) if self.to_float32 else loaded

    def _raw_file(self, file: Path | bytes) -> np.ndarray:
        name = repr(str(file)) if isinstance(file, Path) else f"of {len(file)} bytes"
        if isinstance(file, Path):
            file = file.read_bytes() if file.is_file() else b""
        contents = np.frombuffer(file, np.uint8)
        pixels = cv2.imdecode(contents, cv2.IMREAD_UNCHANGED) if contents.size else None
        reason = "OpenCV cannot read it" if pixels is None else self._misfit(np.atleast_3d(pixels))
        if pixels is None or reason:
            raise ImageError(f"Cannot use the image {name}: {reason}.", reason)
        return _swap_red_and_blue(np.atleast_3d(pixels))

    def _misfit(self, pixels: np.ndarray) -> str:
        if pixels.shape[2] == self.channels:
            return ""
        return f"it has {pixels.shape[2]} channels, and the model takes {self.channels}"


def is_one_image(value: object) -> bool:
    """An array of three axes is a stack of grey images if none of them can be the channels."""
    if not isinstance(value, np.ndarray | Tensor):
        return isinstance(value, str | PathLike | ENCODED | Image.Image)
    if value.ndim != 3:
        return value.ndim == 2
    return value.shape[2] in _CHANNELS or len(value) in _CHANNELS


def for_drawing(pixels: np.ndarray) -> np.ndarray:
    """Return what `PixelReader.read` gave, as [H, W, 3] RGB bytes."""
    pixels = three_channels(pixels)
    return pixels if pixels.dtype == np.uint8 else to_bytes(pixels, range_of([pixels]))


def _swap_red_and_blue(pixels: np.ndarray) -> np.ndarray:
    channels = pixels.shape[2]
    if channels == 1:
        return pixels
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR if channels == 3 else cv2.COLOR_RGBA2BGRA)
