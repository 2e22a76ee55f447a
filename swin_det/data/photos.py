"""Read a photo's header or its pixels, whatever its suffix, depth and channels."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from swin_det.errors import InputError

MOST_PIXELS = 500_000_000
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap the sides
# Pillow knows more, but would hand an EPS file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF")


class PhotoError(InputError):
    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class Header(NamedTuple):
    stored: tuple[int, int]  # width and height
    upright: tuple[int, int]  # after the EXIF rotation
    is_turned: bool


def read_header(path: Path) -> Header:
    with _opened(path) as photo:
        orientation = _orientation(photo)
        upright = (photo.height, photo.width) if orientation in _QUARTER_TURNS else photo.size
        return Header(photo.size, upright, orientation in range(2, 9))


def read_photo(path: Path, as_stored: bool = False) -> np.ndarray:
    """[H, W, 3] RGB bytes, turned upright unless `as_stored`."""
    with _opened(path) as photo:
        return to_rgb(photo, as_stored)


def to_rgb(photo: Image.Image, as_stored: bool = False) -> np.ndarray:
    _refuse_unusable(photo)
    if not as_stored and _orientation(photo) != 1:
        photo = ImageOps.exif_transpose(photo)
    if photo.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255
        values = np.asarray(photo)
        if values.min() < 0 or values.max() >= 2**16:
            raise ValueError("its values do not fit in 16 bits")
        photo = Image.fromarray((values >> 8).astype(np.uint8))
    elif photo.mode == "P":  # Pillow warns of transparency on the direct way
        photo = photo.convert("RGBA")
    return np.asarray(photo if photo.mode == "RGB" else photo.convert("RGB"))


def _orientation(photo: Image.Image) -> int:
    # Without EXIF in its header, Pillow would decode a whole PNG to look further.
    return photo.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in photo.info else 1


def _refuse_unusable(photo: Image.Image) -> None:
    if photo.width * photo.height > MOST_PIXELS:
        raise ValueError(
            f"{photo.width}x{photo.height} is past the limit of {MOST_PIXELS // 10**6} megapixels"
        )
    if photo.mode == "F":
        raise ValueError("its pixels are floats, with no known range")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    Image.init()
    # Pillow's own limit is below a 200-megapixel phone's.
    pillows_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as photo:
            _refuse_unusable(photo)
            yield photo
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        unknown = isinstance(error, UnidentifiedImageError)
        reason = (
            "not in a known picture format"
            if unknown
            else getattr(error, "strerror", None) or str(error)
        )
        raise PhotoError(
            f"Cannot read the photo {str(path)!r}: {reason}. Replace it, or leave it out.", reason
        ) from error
    finally:
        Image.MAX_IMAGE_PIXELS = pillows_limit
