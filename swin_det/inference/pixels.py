"""An image in any of the forms that a user gives, as the pixels that a model was trained on."""

import sys
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from swin_det.data.media.bit_depth import ValueRange, range_of, to_bytes
from swin_det.data.media.images import ImageError, read_image, three_channels, to_rgb
from swin_det.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

ImageLike: TypeAlias = "str | PathLike[str] | bytes | np.ndarray | Tensor | Image.Image"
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
        if _is_tensor(image):
            image = _as_array(image)
        if not isinstance(image, np.ndarray):
            kinds = "a path, a file's bytes, an array, a tensor or a PIL image"
            raise InputError(f"An image is {kinds}, not a {type(image)}.")
        pixels = image[..., None] if image.ndim == 2 else image
        if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS or not image.size:
            shape = list(image.shape)
            raise InputError(f"An image's array is [H, W] or [H, W, 3 or 4], not {shape}.")
        if bgr:
            pixels = _swap_red_and_blue(pixels)
        if self.is_raw:
            if reason := self._misfit(pixels):
                raise InputError(f"Cannot use the image: {reason}.")
            return pixels
        is_scaled = self.value_range and image.dtype.kind in "iuf"
        if image.dtype not in (np.uint8, np.uint16) and not is_scaled:
            raise InputError(f"An image's array is uint8 (0 to 255) or uint16, not {image.dtype}.")
        return three_channels(to_bytes(pixels[..., :3], self.value_range))

    def _raw_file(self, file: Path | bytes) -> np.ndarray:
        name = repr(str(file)) if isinstance(file, Path) else f"of {len(file)} bytes"
        if isinstance(file, Path):
            file = file.read_bytes() if file.is_file() else b""
        import cv2  # only such models need it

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


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # a caller who has a tensor has imported it
    return torch is not None and isinstance(value, torch.Tensor)


def _as_array(tensor: Any) -> np.ndarray:
    is_planar = tensor.ndim == 3 and len(tensor) in _CHANNELS
    tensor = tensor.float() if tensor.is_floating_point() else tensor  # numpy has no bf16
    return (tensor.permute(1, 2, 0) if is_planar else tensor).numpy(force=True)


def is_one_image(value: Any) -> bool:
    """An array of three axes is a stack of grey images if none of them can be the channels."""
    if not (isinstance(value, np.ndarray) or _is_tensor(value)):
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
    return pixels if channels == 1 else pixels[..., [2, 1, 0, 3][:channels]]
