"""Images of more than 8 bits, brought to bytes by the range of values that their data set uses."""

import warnings
from collections.abc import Iterable
from math import ceil

import numpy as np

ValueRange = tuple[float, float]  # the values that become 0 and 255

_OUTLIERS = 0.01  # percent of an image at either end
_STRAY_FRACTION, _MAX_STRAYS = 0.005, 100  # of an image's values; more may be an object
_STRAY_GAP = 4  # times the span of the rest; a small bright spot has values in between
_FILL_VALUES = (-999, 1e30)  # at or beyond these, one stray value may cover any part of an image
_FILL_GAP = 0.5  # times the span of the rest
_ODD_IMAGES = 0.1  # of a set, at most
_SAMPLED_VALUES = 2**20
_ROWS_AT_ONCE = 256
_DEPTHS = (8, 10, 12, 14)  # of the sensors whose images are stored in 16 bits
_MAX_OVERSHOOT, _MIN_USED = 0.25, 0.125  # of a range, for data to fit it


class RangeWarning(UserWarning):
    pass


def valid_values(pixels: np.ndarray, no_data: float | None) -> np.ndarray:
    """Return an even sample of an image's values, apart from NaN and `no_data`."""
    step = ceil((pixels.size / _SAMPLED_VALUES) ** 0.5)
    sample = pixels[::step, ::step]
    return sample[np.isfinite(sample) & ~_is_no_data(sample, no_data)]


def _is_no_data(pixels: np.ndarray, no_data: float | None) -> np.ndarray:
    if no_data is None:
        return np.zeros(pixels.shape, bool)
    return np.isclose(pixels, no_data, rtol=1e-6, atol=0)  # the tag is text, with too few digits


def range_of(images: Iterable[np.ndarray]) -> ValueRange:
    """Return the range that covers the `valid_values` of a set's images, apart from the outliers in
    each, and from a few images that reach far beyond all others."""
    ends, extremes = [], []
    for values in images:
        if values.size:
            values = _without_strays(np.sort(values, axis=None).astype(float))
            ends.append(np.percentile(values, [_OUTLIERS, 100 - _OUTLIERS], method="nearest"))
            extremes.append(values[[0, -1]])
    low, high = _covering(ends)
    if low == high:
        low, high = _covering(extremes)
    return low, high if high > low else low + 1


def _without_strays(ordered: np.ndarray) -> np.ndarray:
    """Drop hot and dead pixels, and a fill value that no tag declares."""
    is_filled = (ordered[0] <= _FILL_VALUES[0], ordered[-1] >= _FILL_VALUES[1])
    rest = ordered[~np.isin(ordered, ordered[[0, -1]][list(is_filled)])]
    if rest.size and max(rest[0] - ordered[0], ordered[-1] - rest[-1]) > _FILL_GAP * np.ptp(rest):
        ordered = rest
    start = min(int(len(ordered) * _STRAY_FRACTION), _MAX_STRAYS)
    stop = len(ordered) - start
    if ordered[start] == ordered[stop - 1]:
        return ordered
    gaps = np.diff(ordered)  # each from a value to the next
    below = np.flatnonzero(gaps[:start] > _STRAY_GAP * (ordered[stop - 1] - ordered[1 : start + 1]))
    above = np.flatnonzero(
        gaps[stop - 1 :] > _STRAY_GAP * (ordered[stop - 1 : -1] - ordered[start])
    )
    return ordered[max(below + 1, default=0) : min(above + stop, default=None)]


def _covering(ranges: list[np.ndarray]) -> ValueRange:
    if not ranges:
        return 0.0, 0.0
    lows, highs = np.sort(ranges, axis=0).T
    odd = max(int(_ODD_IMAGES * len(ranges)), 1) if len(ranges) > 2 else 0
    usual_low, usual_high = lows[odd], highs[-1 - odd]
    span = usual_high - usual_low or np.inf
    return float(lows[lows >= usual_low - span][0]), float(highs[highs <= usual_high + span][-1])


def fits(found: ValueRange, value_range: ValueRange) -> bool:
    """Return whether `value_range` neither clips nor flattens data in the range `found`."""
    span = value_range[1] - value_range[0]
    overshoot = max(value_range[0] - found[0], found[1] - value_range[1])
    return overshoot <= _MAX_OVERSHOOT * span and found[1] - found[0] >= _MIN_USED * span


def to_bytes(
    pixels: np.ndarray, value_range: ValueRange | None, no_data: float | None = None
) -> np.ndarray:
    """Scale an image to bytes, in which NaN and `no_data` are black. Bytes stay as they are. With
    no range, an image is scaled by the bits that it uses."""
    if pixels.dtype == np.uint8:
        return pixels
    if (value_range := value_range or _range_by_depth(pixels, no_data)) is None:
        return (pixels * ~_is_no_data(pixels, no_data) >> 8).astype(np.uint8)
    (low, high), result = value_range, np.empty(pixels.shape, np.uint8)
    for start in range(0, len(pixels), _ROWS_AT_ONCE):
        rows = pixels[start : start + _ROWS_AT_ONCE]
        with np.errstate(over="ignore"):  # a fill value may be the largest that its type has
            scaled = (rows.astype(np.float32) - np.float32(low)) * np.float32(255 / (high - low))
        scaled[_is_no_data(rows, no_data)] = 0
        result[start : start + _ROWS_AT_ONCE] = (
            np.nan_to_num(scaled, copy=False).clip(0, 255).round()
        )
    if (result.max() == 0 and pixels.max() > pixels.min()) or (result == 255).mean() > 0.9:
        _warn(f"An image's values lie outside those of the training data, {low:g} to {high:g}.")
    return result


def _range_by_depth(pixels: np.ndarray, no_data: float | None) -> ValueRange | None:
    """Return the range of the 8 to 14 bits that an image uses, or None if it uses all 16."""
    if pixels.dtype.kind == "f":
        raise ValueError("its pixels are floats, and the model knows no range for them")
    values = pixels[~_is_no_data(pixels, no_data)] if no_data is not None else pixels
    if values.size and (values.min() < 0 or values.max() >= 2**16):
        raise ValueError("its values do not fit in 16 bits, and the model knows no range for them")
    highest = range_of([valid_values(pixels, no_data)])[1]
    bits = next((bits for bits in _DEPTHS if highest < 2**bits), None)
    if bits is None or not values.any():
        return None
    _warn(
        f"The model knows no range for 16-bit images, so one whose values fit in {bits} bits is "
        f"read as {bits}-bit. Train on such images to give it a range, or convert them to 8 bits."
    )
    return 0, 2**bits - 1


def _warn(message: str) -> None:
    warnings.warn(message, RangeWarning, stacklevel=1)
