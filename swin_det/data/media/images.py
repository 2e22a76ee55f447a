"""Read an image's header or its pixels, whatever its suffix, depth and channels."""

import json
import struct
import threading
from base64 import b64decode
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import BufferedReader, BytesIO
from math import ceil
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError

from swin_det.data.media import pillow_gaps, tiff
from swin_det.data.media.bit_depth import ValueRange, range_of, to_bytes, valid_values
from swin_det.data.media.drawn import MARK
from swin_det.data.media.tiff import Tiff
from swin_det.data.values import Id
from swin_det.errors import InputError, import_extra

MAX_PIXELS = 500_000_000
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap the sides
# The steps down and across that then make the image upright
_TO_UPRIGHT = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 5: (1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1")
_RANGE_SAMPLES = 64
_LIMIT_LOCK = threading.Lock()
# Pillow knows more, but would hand an EPS file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
_ANIMATIONS = ("GIF", "PNG", "WEBP", "AVIF")


class ImageError(InputError):
    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(slots=True)
class ImageRecord:
    """An image of a data set. A side or a name that neither labels nor file give is 0 or empty."""

    id: Id
    file_name: str = ""
    width: int = 0
    height: int = 0
    path: str = ""  # empty until the file has been found and checked
    label_file: str = ""  # in a format that has one for each image
    has_high_bit_depth: bool = False
    is_rotated: bool = False  # by its EXIF data
    as_stored: bool = False  # whether its labels were drawn without that rotation
    has_clipped_boxes: bool = False  # whether some of its labels crossed its edge
    is_predicted: bool = False  # whether its labels are a model's, which nobody has edited
    absent_classes: tuple[str, ...] | None = None  # LVIS leaves open whether it has any others
    partly_labelled: tuple[str, ...] = ()  # LVIS's classes of which it has unlabelled objects too


class Header(NamedTuple):
    stored: tuple[int, int]  # width and height
    upright: tuple[int, int]  # after the EXIF rotation
    is_rotated: bool
    has_high_bit_depth: bool  # over 8 bits
    is_drawn: bool  # whether it is a copy that we drew on
    is_animated: bool


def read_header(path: Path, extra_bands: bool = False) -> Header:
    with _opened(path, extra_bands) as image:
        orientation = _orientation(image)
        upright = image.size[::-1] if orientation in _QUARTER_TURNS else image.size
        notes = {} if isinstance(image, Tiff) else image.info
        return Header(
            image.size,
            upright,
            orientation in _TO_UPRIGHT,
            _has_high_bit_depth(image),
            is_drawn=notes.get("comment", notes.get("Comment")) in (MARK, MARK.encode()),
            is_animated=_is_animated(image),
        )


def _is_animated(image: Image.Image | Tiff) -> bool:
    """A phone's JPEG or HEIC may hold further pictures, such as a depth map, that are no frames."""
    return getattr(image, "format", None) in _ANIMATIONS and getattr(image, "is_animated", False)


def read_animation(path: Path) -> Iterator[tuple[np.ndarray, float]]:
    """Yield each frame as [H, W, 3] RGB bytes, with its milliseconds."""
    with _opened(path) as image:
        assert isinstance(image, Image.Image)
        for frame in ImageSequence.Iterator(image):
            pixels = np.asarray(frame.convert("RGBA").convert("RGB"))
            yield _upright(pixels, _orientation(image)), frame.info.get("duration") or 0


def read_image(
    path: Path | bytes, as_stored: bool = False, value_range: ValueRange | None = None
) -> np.ndarray:
    """[H, W, 3] RGB bytes, turned upright unless `as_stored`. `value_range` is for images of
    over 8 bits. `path` may be a file's contents."""
    with _opened(path) as image:
        return to_rgb(image, as_stored, value_range)


def read_for_display(record: ImageRecord, value_range: ValueRange | None = None) -> np.ndarray:
    """Read a checked image as RGB bytes. With no range given, a 16-bit one is scaled by its own."""
    with _opened(Path(record.path), extra_bands=True) as image:
        return _as_bytes(image, record.as_stored, value_range)


def read_reduced(path: Path, side: int) -> np.ndarray:
    """Return an upright image squeezed to [side, side, 3] RGB bytes. A JPEG is decoded at less
    than its size, and an image of over 8 bits is scaled by its own range."""
    with _opened(path, extra_bands=True) as image:
        if isinstance(image, Image.Image) and image.format == "JPEG":
            orientation, draft = _orientation(image), image.draft("RGB", (2 * side, 2 * side))
            small = image.resize((side, side), Image.Resampling.BILINEAR, draft and draft[1])
            return _upright(np.asarray(small.convert("RGB")), orientation)
        whole = Image.fromarray(_as_bytes(image, False, None))
    return np.asarray(whole.resize((side, side), Image.Resampling.BILINEAR))


def _as_bytes(
    image: Image.Image | Tiff, as_stored: bool, value_range: ValueRange | None
) -> np.ndarray:
    pixels, no_data = _pixels(image, as_stored)[..., :3], _no_data(image)
    if value_range is None and pixels.dtype != np.uint8:
        value_range = range_of([valid_values(pixels, no_data)])
    return three_channels(to_bytes(pixels, value_range, no_data))


def find_range(records: Sequence[ImageRecord]) -> ValueRange | None:
    """Find the range of values in an even sample of the images that have over 8 bits, if any do."""

    def values(record: ImageRecord) -> np.ndarray:
        with _opened(Path(record.path), extra_bands=True) as image:
            return valid_values(_pixels(image, as_stored=True), _no_data(image))

    chosen = [record for record in records if record.has_high_bit_depth]
    if not chosen:
        return None
    chosen.sort(key=lambda record: record.file_name)
    return range_of(map(values, chosen[:: ceil(len(chosen) / _RANGE_SAMPLES)]))


def read_values(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Return [H, W, channels] as stored, with no palette applied, and any alpha [H, W]."""
    with _opened(path) as image:
        if isinstance(image, Tiff):
            return image.values(), image.alpha()
        values = np.atleast_3d(np.asarray(image)) if image.mode == "P" else _decoded(image)
        if not image.has_transparency_data:
            return values, None
        return values, np.asarray(image.convert("RGBA"))[..., 3]


def to_rgb(
    image: Image.Image | Tiff, as_stored: bool = False, value_range: ValueRange | None = None
) -> np.ndarray:
    _refuse_large(image)
    return three_channels(to_bytes(_pixels(image, as_stored), value_range, _no_data(image)))


def three_channels(pixels: np.ndarray) -> np.ndarray:
    """Grey is repeated, two channels become red and green, and a fourth is dropped."""
    if pixels.shape[2] == 2:
        return np.dstack([pixels, np.zeros_like(pixels[..., 0])])
    return np.ascontiguousarray(pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels[..., :3])


def _pixels(image: Image.Image | Tiff, as_stored: bool) -> np.ndarray:
    """[H, W, channels] at their own depth."""
    # Not ImageOps.exif_transpose, which rewrites the EXIF data and fails on a mistyped tag.
    orientation = 1 if as_stored else _orientation(image)
    return _upright(image.pixels() if isinstance(image, Tiff) else _decoded(image), orientation)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    down, across = _TO_UPRIGHT.get(orientation, (1, 1))
    return (pixels.swapaxes(0, 1) if orientation in _QUARTER_TURNS else pixels)[::down, ::across]


def _decoded(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return np.atleast_3d(np.asarray(image))
    if _has_high_bit_depth(image):
        return pillow_gaps.decode_16_bits(image)
    if image.mode in ("L", "RGB"):
        return np.atleast_3d(np.asarray(image))
    # Pillow warns of a palette's transparency on the direct way.
    return np.asarray((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def _has_high_bit_depth(image: Image.Image | Tiff) -> bool:
    if isinstance(image, Tiff):
        return image.has_high_bit_depth
    return image.mode.startswith(("I", "F")) or pillow_gaps.bits_of(image) > 8


def _no_data(image: Image.Image | Tiff) -> float | None:
    return image.no_data if isinstance(image, Tiff) else None


def _orientation(image: Image.Image | Tiff) -> int:
    if isinstance(image, Tiff):
        return image.orientation
    # Without EXIF in its header, Pillow would decode a whole PNG to look further.
    return image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1


def _refuse_large(image: Image.Image | Tiff) -> None:
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels")


@contextmanager
def _in_pillow(file: BinaryIO, start: bytes) -> Iterator[Image.Image]:
    if start[4:] in _HEIC_BRANDS:
        import_extra("pillow_heif", "heic").register_heif_opener()
    Image.init()
    with ExitStack() as lifted:
        usual = lifted.enter_context(_without_pillows_limit())
        formats = [name for name in _FORMATS if name in Image.OPEN]
        try:
            image = Image.open(file, formats=formats)
        except UnidentifiedImageError:
            if not start.startswith(pillow_gaps.PNG_SIGNATURE):
                raise
            file.seek(0)
            mended = pillow_gaps.without_bad_metadata(file.read())
            image = Image.open(BytesIO(mended), formats=formats)
        with image:
            if usual is None or image.width * image.height <= usual:
                lifted.close()  # so that other threads decode meanwhile
            yield image


@contextmanager
def _opened(path: Path | bytes, extra_bands: bool = False) -> Iterator[Image.Image | Tiff]:
    image: Image.Image | Tiff
    try:
        with _file_of(path) as file:
            start = file.peek(12)[:12]
            is_tiff = start.startswith(tiff.SIGNATURES)
            with tiff.opened(file) if is_tiff else _in_pillow(file, start) as image:
                _refuse_large(image)
                if isinstance(image, Tiff) and image.bands > 3 and not extra_bands:
                    raise ValueError(f"it has {image.bands} bands; save the three to use")
                yield image
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        reason = getattr(error, "strerror", None) or str(error)
        if isinstance(error, UnidentifiedImageError):
            reason = "not in a known image format"
        name = repr(str(path)) if isinstance(path, Path) else f"of {len(path)} bytes"
        message = f"Cannot read the image {name}: {reason}. Replace it, or leave it out."
        raise ImageError(message, reason) from error


def _file_of(image: Path | bytes) -> BufferedReader:
    """A labelme file stands for the image that is embedded in it."""
    if isinstance(image, bytes):
        return BufferedReader(BytesIO(image))
    file = image.open("rb")
    if image.suffix.lower() != ".json":
        return file
    with file:
        contents = json.load(file)
    if not (isinstance(contents, dict) and isinstance(contents.get("imageData"), str)):
        raise ValueError("it is a JSON file with no imageData")
    return _file_of(b64decode(contents["imageData"]))


@contextmanager
def _without_pillows_limit() -> Iterator[int | None]:
    """Turn off Pillow's limit on pixels for a while. A phone's photos may be over it."""
    with _LIMIT_LOCK:
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield usual
        finally:
            Image.MAX_IMAGE_PIXELS = usual
