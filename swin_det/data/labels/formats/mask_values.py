"""The values in a mask image, and what shows that they do not number objects or classes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.labels.problems import Problems
from swin_det.data.media.images import ImageError, read_values

_BACKGROUND_FRACTION = 0.9  # of a mask's border
_FRINGE_FRACTION = 0.25  # of the pixels along its objects' edges
_MIN_FRINGE_VALUES = 3  # one may be a drawn outline
_NEIGHBOURS = np.ones((3, 3), bool)


def read_numbers(file: Path) -> np.ndarray:
    """Return [H, W] whole numbers. Each colour is a number, and a transparent background is 0."""
    values, alpha = read_values(file)
    if values.dtype.kind == "f" and not (values == values.round()).all():
        raise ImageError("", "its values are not whole numbers")
    if (values == values[..., :1]).all():
        numbers = values[..., 0].astype(np.int64)
    else:
        numbers = values.astype(np.int64) @ (256**values.itemsize) ** np.arange(values.shape[2])
    if alpha is None or not alpha.any() or _border(alpha).mean() > alpha.max() / 2:
        return numbers
    numbers[(numbers == 0) & (alpha > 0)] = numbers.max() + 1  # black is then an object
    return np.where(alpha > alpha.max() // 2, numbers, 0)


def without_background(numbers: np.ndarray, name: str, problems: Problems) -> np.ndarray:
    """Warn of a background that is not 0, such as a white one, and clear it where that is safe."""
    values, counts = np.unique(border := _border(numbers), return_counts=True)
    commonest, has_zero = values[counts.argmax()], not numbers.all()
    fraction = counts.max() / border.size
    if commonest > 0 and not has_zero and fraction > 0.5:
        remedy = "The value along their border is read as the background; make it 0."
        problems.warn("masks whose background is white, or another value than 0", name, remedy)
        return np.where(numbers == commonest, 0, numbers)
    if commonest > 0 and fraction > _BACKGROUND_FRACTION:
        remedy = "That is read as an object, and black as the background; if wrongly, invert them."
        problems.warn("masks with white, or another value than 0, all round", name, remedy)
    return numbers


def _border(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])


def has_blended_edges(numbers: np.ndarray) -> bool:
    """Return whether the objects have a fringe of other values, as smoothing and JPEG leave."""
    is_edge, meets_object = np.zeros((2, *numbers.shape), bool)
    for one, other in _neighbouring_pixels():
        differs = numbers[one] != numbers[other]
        is_edge[one] |= differs
        meets_object[one] |= differs & (numbers[other] > 0)
    corner = numbers[:-1, :-1]
    is_flat = (
        (corner == numbers[1:, :-1]) & (corner == numbers[:-1, 1:]) & (corner == numbers[1:, 1:])
    )
    padded = np.pad(is_flat, 1)  # [H + 1, W + 1]: whether each block of 2x2 pixels has one value
    is_solid = padded[:-1, :-1] | padded[1:, :-1] | padded[:-1, 1:] | padded[1:, 1:]
    fringe = numbers[meets_object & ~is_solid & (numbers > 0)]
    is_common = fringe.size > _FRINGE_FRACTION * np.count_nonzero(is_edge & (numbers > 0))
    return is_common and len(np.unique(fringe)) >= _MIN_FRINGE_VALUES


def _neighbouring_pixels() -> Iterator[tuple[tuple[slice, slice], tuple[slice, slice]]]:
    """Yield the slices that pair each pixel with the one above, below, left and right of it."""
    first, last, every = slice(None, -1), slice(1, None), slice(None)
    for one, other in (((first, every), (last, every)), ((every, first), (every, last))):
        yield one, other
        yield other, one


def by_value(numbers: np.ndarray) -> Iterator[tuple[int, CroppedMask]]:
    """Yield each value above 0 with its pixels."""
    from scipy.ndimage import find_objects  # slow to import

    distinct = np.unique(numbers)
    extents = find_objects(distinct.searchsorted(numbers) + 1)
    for value, (rows, columns) in zip(distinct.tolist(), extents, strict=True):
        if value > 0:
            yield value, CroppedMask(numbers[rows, columns] == value, columns.start, rows.start)


def regions_of(mask: CroppedMask) -> list[CroppedMask]:
    """Return the connected parts of a mask. Pixels that meet at a corner are connected."""
    from scipy.ndimage import label

    parts = by_value(label(mask.pixels, _NEIGHBOURS)[0])
    return [CroppedMask(p.pixels, p.left + mask.left, p.top + mask.top) for _, p in parts]


def count_regions(mask: CroppedMask) -> tuple[int, int]:
    """Return the number of a mask's connected parts, and of those that are more than specks."""
    from scipy.ndimage import binary_erosion, label

    parts, count = label(mask.pixels, _NEIGHBOURS)
    if count == 1:
        return 1, 1
    return count, len(np.unique(parts[binary_erosion(mask.pixels, _NEIGHBOURS)]))
