"""Images of more than 8 bits, brought to bytes by the range of values that their data set uses."""

import warnings
from collections.abc import Iterable
from math import ceil

import numpy as np

ValueRange = tuple[float, float]  # the values that become 0 and 255

_OUTLIERS = 0.01  # percent of an image at either end, such as hot pixels
_SAMPLED_VALUES = 2**20
_ROWS_AT_ONCE = 256
_BLACK = 64  # the high byte of 14-bit data stays under this


class RangeWarning(UserWarning):
    pass


def range_of(images: Iterable[np.ndarray]) -> ValueRange:
    """It covers every image, apart from its outliers."""
    ends, extremes = [], []
    for pixels in images:
        step = ceil((pixels.size / _SAMPLED_VALUES) ** 0.5)
        if (values := (some := pixels[::step, ::step])[np.isfinite(some)]).size:
            ends += np.percentile(values, [_OUTLIERS, 100 - _OUTLIERS], method="nearest").tolist()
            extremes += [values.min().item(), values.max().item()]
    chosen = (ends if len(set(ends)) > 1 else extremes) or [0]
    return float(min(chosen)), float(max(chosen) if max(chosen) > min(chosen) else min(chosen) + 1)


def to_bytes(pixels: np.ndarray, value_range: ValueRange | None) -> np.ndarray:
    """Bytes stay as they are. With no range, 16 bits keep their high byte."""
    if pixels.dtype == np.uint8:
        return pixels
    if value_range is None:
        return _high_byte(pixels)
    (low, high), result = value_range, np.empty(pixels.shape, np.uint8)
    for start in range(0, len(pixels), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        scaled = (pixels[rows].astype(np.float32) - np.float32(low)) * np.float32(
            255 / (high - low)
        )
        result[rows] = np.nan_to_num(scaled, copy=False).clip(0, 255).round()
    if (result.max() == 0 and pixels.max() > pixels.min()) or (result == 255).mean() > 0.9:
        _warn(f"An image's values lie outside those of the training data, {low:g} to {high:g}.")
    return result


def _high_byte(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind == "f":
        raise ValueError("its pixels are floats, and the model knows no range for them")
    if pixels.min() < 0 or pixels.max() >= 2**16:
        raise ValueError("its values do not fit in 16 bits, and the model knows no range for them")
    result = (pixels >> 8).astype(np.uint8)
    if result.max() < _BLACK and pixels.any():
        _warn(
            "A 16-bit image is nearly black: the model knows no range for its values, so only the "
            "high byte is kept. Train on such images to give it one, or convert them to 8 bits."
        )
    return result


def _warn(message: str) -> None:
    warnings.warn(message, RangeWarning, stacklevel=1)
