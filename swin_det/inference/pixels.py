"""An image in any of the forms that a user gives, as the pixels that a model was trained on."""

from os import PathLike
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from swin_det.data.depth import ValueRange, range_of, to_bytes
from swin_det.data.images import ImageError, read_image, three_channels, to_rgb
from swin_det.errors import InputError

ImageLike = str | PathLike[str] | np.ndarray | Image.Image


class PixelReader(NamedTuple):
    color_type: str = "color"  # of the pipeline's LoadImageFromFile
    channels: int = 3  # of the backbone
    to_float32: bool = False
    value_range: ValueRange | None = None  # of its training images, if they had over 8 bits

    @property
    def is_raw(self) -> bool:
        """Whether the model takes a file's own channels and values, as OpenCV decodes them."""
        return self.color_type == "unchanged"

    def read(self, image: ImageLike) -> np.ndarray:
        """[H, W, 3] RGB bytes. If `is_raw`, [H, W, channels] of any type, red first."""
        if isinstance(image, str | PathLike):
            path = Path(image).expanduser()
            return (
                self._raw_file(path) if self.is_raw else read_image(path, False, self.value_range)
            )
        if isinstance(image, Image.Image):
            try:
                image = np.asarray(image) if self.is_raw else to_rgb(image, False, self.value_range)
            except (OSError, ValueError) as error:
                raise InputError(f"Cannot use the image: {error}.") from error
        if not isinstance(image, np.ndarray):
            raise InputError(f"An image is a path, an array or a PIL image, not a {type(image)}.")
        pixels = image[..., None] if image.ndim == 2 else image
        if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not image.size:
            shape = list(image.shape)
            raise InputError(f"An image's array is [H, W] or [H, W, 3 or 4], not {shape}.")
        if self.is_raw:
            if reason := self._misfit(pixels):
                raise InputError(f"Cannot use the image: {reason}.")
            return pixels
        is_scaled = self.value_range and image.dtype.kind in "iuf"
        if image.dtype not in (np.uint8, np.uint16) and not is_scaled:
            raise InputError(f"An image's array is uint8 (0 to 255) or uint16, not {image.dtype}.")
        return three_channels(to_bytes(pixels[..., :3], self.value_range))

    def for_pipeline(self, pixels: np.ndarray) -> np.ndarray:
        """What `read` gave, as the pipeline's first step would have loaded it."""
        is_grey = self.color_type == "grayscale"
        loaded = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if is_grey else _swap_red_and_blue(pixels)
        return loaded.astype(np.float32) if self.to_float32 else loaded

    def _raw_file(self, path: Path) -> np.ndarray:
        contents = np.fromfile(path, np.uint8) if path.is_file() else np.zeros(0, np.uint8)
        pixels = cv2.imdecode(contents, cv2.IMREAD_UNCHANGED) if contents.size else None
        reason = "OpenCV cannot read it" if pixels is None else self._misfit(np.atleast_3d(pixels))
        if pixels is None or reason:
            raise ImageError(f"Cannot use the image {str(path)!r}: {reason}.", reason)
        return _swap_red_and_blue(np.atleast_3d(pixels))

    def _misfit(self, pixels: np.ndarray) -> str:
        if pixels.shape[2] == self.channels:
            return ""
        return f"it has {pixels.shape[2]} channels, and the model takes {self.channels}"


def for_drawing(pixels: np.ndarray) -> np.ndarray:
    """What `PixelReader.read` gave, as [H, W, 3] RGB bytes."""
    pixels = three_channels(pixels)
    return pixels if pixels.dtype == np.uint8 else to_bytes(pixels, range_of([pixels]))


def _swap_red_and_blue(pixels: np.ndarray) -> np.ndarray:
    channels = pixels.shape[2]
    if channels == 1:
        return pixels
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR if channels == 3 else cv2.COLOR_RGBA2BGRA)
