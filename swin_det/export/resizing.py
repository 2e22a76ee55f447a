"""mmdet's `Resize`, as a graph that equals it to the last bit.

ONNX's own Resize rounds bytes otherwise than OpenCV, which is enough to tip a threshold. Pixels are
floats that hold whole numbers under 2**24, and sizes are integers: not every runtime has doubles.
"""

from math import gcd

import torch
from torch import Tensor, nn

from swin_det.export.onnx_ops import clamped, count_to, divide, sizes_of
from swin_det.inference.pixels import PixelReader

_ONE = 2**11  # a weight of 1 in OpenCV's fixed-point resizing
_LUMA, _LUMA_ONE = (9798.0, 19235.0, 3735.0), 2**15  # OpenCV's weights of red, green and blue
_MAX_EXACT_SIDE = 2**15
_STEPS = 2**24 // _MAX_EXACT_SIDE  # in a pixel


class Fit(nn.Module):
    """`scale` is a long and a short side to fit or, without `keep_ratio`, a width and a height."""

    def __init__(
        self, scale: tuple[int, int], reader: PixelReader, keep_ratio: bool = True
    ) -> None:
        super().__init__()
        self._size, self._reader = (max(scale), min(scale)), reader
        self._fixed_sides = None if keep_ratio else torch.tensor(scale[::-1])
        self._rounded_down = torch.tensor([(0, 0), *_ties_rounded_down(*self._size)])

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """[H, W, C] bytes to floats [h, w, C], and the factors h / H and w / W."""
        sides = sizes_of(pixels := image.float())[:2]  # TensorRT can only cast bytes
        if self._reader.color_type == "grayscale":
            luma = (pixels * torch.tensor(_LUMA)).sum(2, keepdim=True)
            pixels = _shifted(luma + _LUMA_ONE // 2, _LUMA_ONE)
        fitted = self._fitted(sides) if self._fixed_sides is None else self._fixed_sides
        resized = _resized(pixels, sides, fitted, rounds=not self._reader.to_float32)
        return resized, fitted.float() / sides.float()

    def _fitted(self, sides: Tensor) -> Tensor:
        own = torch.cat([sides.amax(0, keepdim=True), sides.amin(0, keepdim=True)])
        wanted = torch.tensor(self._size)
        # The side that limits the scale: 0 for the long one, and 1 for the short one.
        tight = (self._size[0] * own[1] - self._size[1] * own[0] > 0).long()
        fitted, remainder = divide(2 * sides * wanted[tight] + own[tight], 2 * own[tight])
        is_listed = (self._rounded_down - own).abs().sum(1).amin(0) == 0
        return torch.maximum(fitted - (remainder == 0).long() * is_listed.long(), torch.tensor(1))


def _ties_rounded_down(long: int, short: int) -> list[tuple[int, int]]:
    """Return the long and the short side of each image whose other side should come to a whole
    number and a half, and which mmcv, by an error in the last bit of a double, rounds down."""
    found = []
    for wanted, other_wanted in ((long, short), (short, long)):
        for side in range(2, _MAX_EXACT_SIDE, 2):
            step = side // gcd(side, 2 * wanted)  # 2 * wanted * other / side is then whole
            for other in range(step, side * other_wanted // wanted + 1, 2 * step):
                halves = 2 * wanted * other // side
                sides = (side, other) if wanted == long else (other, side)
                scale = min(long / max(sides), short / min(sides))
                is_tie = halves % 2 == 1 and sides[0] >= sides[1]
                if is_tie and int(other * scale + 0.5) == halves // 2:
                    found.append(sides)
    return found


def _resized(image: Tensor, sides: Tensor, fitted: Tensor, rounds: bool) -> Tensor:
    """[H, W, C] to [h, w, C], as `cv2.resize` does."""
    (ys, downs), (xs, acrosses) = (_taps(sides[axis], fitted[axis]) for axis in (0, 1))
    channels, blended = int(image.shape[2]), []
    if rounds:
        downs, acrosses = (
            [(weight * _ONE).round() for weight in each] for each in (downs, acrosses)
        )
    # Rows of all channels, as runtimes are slow to broadcast along an axis of three.
    acrosses = [(weight[:, None] * torch.ones(channels)).reshape(-1) for weight in acrosses]
    for y, down in zip(ys, downs, strict=True):
        places = ((y * sides[1])[:, None] + x for x in xs)
        left, right = (image.reshape(-1, channels)[each].flatten(1) for each in places)
        line = left * acrosses[0] + right * acrosses[1]
        blended.append(_fixed_point(line, down[:, None]) if rounds else line * down[:, None])
    total = _shifted(blended[0] + blended[1] + 2, 4) if rounds else blended[0] + blended[1]
    return total.unflatten(1, (-1, channels))


def _fixed_point(line: Tensor, weight: Tensor) -> Tensor:
    """Return OpenCV's `((line >> 4) * weight) >> 16`, in two parts that a float holds exactly."""
    line, high = _shifted(line, 16), _shifted(weight, 16)
    return _shifted(line * high + (line * (weight / 16 - high)).floor(), 2**12)


def _taps(before: Tensor, after: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """For each new pixel along an axis, return the old ones on either side, and their weights."""
    twice = (2 * count_to(after) + 1) * before - after  # its place, times `2 * after`
    whole, remainder = divide(twice, 2 * after)
    # OpenCV rounds the place to a float once. So the part that a float holds exactly comes first.
    steps, remainder = divide(remainder * _STEPS, 2 * after)
    places = (
        whole.float() + steps.float() / _STEPS + remainder.float() / (2 * _STEPS * after.float())
    )
    first = places.floor()
    pixels = [clamped(first.long() + step, 0, before - 1) for step in (0, 1)]
    return pixels, [1 - (places - first), places - first]


def _shifted(whole: Tensor, power_of_two: int) -> Tensor:
    return (whole * (1 / power_of_two)).floor()
