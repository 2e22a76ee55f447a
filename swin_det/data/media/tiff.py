"""TIFF files, whose layouts Pillow reads only in part."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import prod
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_UNSPECIFIED = 0  # an extra sample that is not alpha
_JPEG = (6, 7)
_GDAL_NO_DATA = 42113
_CODEC_ERRORS = (RuntimeError, LookupError, TypeError, ArithmeticError)


class Tiff:
    """The first image of a file. Thumbnails and a pyramid's smaller levels are passed over."""

    def __init__(self, series: Any) -> None:
        self._series, self._page = series, series.keyframe
        sizes = dict(zip(series.axes, series.shape, strict=True))
        self.size: tuple[int, int] = sizes.pop("X"), sizes.pop("Y")
        samples, channels = sizes.pop("S", 1), sizes.pop("C", 1)
        if (planes := prod(sizes.values())) > 1:
            raise ValueError(f"it is a stack of {planes} planes; save one plane, or a projection")
        if series.dtype.kind == "c":
            raise ValueError("its values are complex numbers; save their magnitude")
        kind, extras = self._page.photometric, self._page.extrasamples
        is_decoded_to_rgb = kind == _YCBCR and self._page.compression in _JPEG
        if (
            kind not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE, _CMYK)
            and not is_decoded_to_rgb
        ):
            raise ValueError(f"its colours are in {getattr(kind, 'name', kind)}; save it as RGB")
        # OpenCV writes a fourth sample without saying that it is alpha.
        has_alpha = extras[-1] != _UNSPECIFIED if extras else kind == _RGB and samples == 4
        self.bands: int = 3 if kind == _CMYK else (samples - has_alpha) * channels
        self.has_high_bit_depth: bool = series.dtype.itemsize > 1 and kind != _PALETTE
        self.orientation: int = self._page.tags.valueof("Orientation", 1)
        self._has_alpha: bool = has_alpha
        self.no_data: float | None = None  # the value of pixels that were not measured
        if kind != _MIN_IS_WHITE:
            with suppress(TypeError, ValueError):
                self.no_data = float(self._page.tags.valueof(_GDAL_NO_DATA))

    def values(self) -> np.ndarray:
        """Return [H, W, bands] as stored."""
        bands = self._samples()
        return bands if self._page.photometric == _CMYK else bands[..., : self.bands]

    def alpha(self) -> np.ndarray | None:
        return self._samples()[..., -1] if self._has_alpha else None

    def _samples(self) -> np.ndarray:
        if any(map(_is_cut_short, self._series.pages)):
            raise ValueError("it is a TIFF that is cut short")
        axes = self._series.axes
        stored = np.moveaxis(self._series.asarray(), (axes.index("Y"), axes.index("X")), (0, 1))
        return stored.reshape(*stored.shape[:2], -1)

    def pixels(self) -> np.ndarray:
        """[H, W, bands], in which more is brighter."""
        values, kind, bits = self.values(), self._page.photometric, self._page.bitspersample
        if kind == _PALETTE:
            colours = self._page.colormap.T
            return (colours >> 8 * int(colours.max() > 255)).astype(np.uint8)[values[..., 0] * 1]
        if kind == _CMYK:
            inks = (values[..., :4] >> 8 * (values.itemsize - 1)).astype(np.uint8)
            return np.asarray(Image.frombytes("CMYK", self.size, inks.tobytes()).convert("RGB"))
        if isinstance(bits, int) and bits < 8:
            values, bits = values.astype(np.uint8) * np.uint8(255 // (2**bits - 1)), 8
        if kind == _MIN_IS_WHITE:
            return 2**bits - 1 - values if values.dtype.kind == "u" else -values
        return values


def _is_cut_short(page: Any) -> bool:
    """Return whether a strip or tile ends past the file, which recent tifffile fills with black.

    It checks the length of contiguous pixels itself.
    """
    if page is None or page.is_contiguous:
        return False
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    return max(ends, default=0) > page.parent.filehandle.size


@contextmanager
def opened(file: BinaryIO) -> Iterator[Tiff]:
    import tifffile  # slow to import

    try:
        with tifffile.TiffFile(file) as contents:
            yield Tiff(contents.series[0])
    except (tifffile.TiffFileError, *_CODEC_ERRORS) as error:
        raise ValueError(f"it is a damaged TIFF ({error})") from error
