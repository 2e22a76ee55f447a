"""From an image of any size to its objects, in its own pixels: all that `predict` does."""

from typing import Any

import torch
from torch import Tensor, nn

from swin_det.errors import InputError
from swin_det.export.rcnn_graph import RcnnGraph, limits_of
from swin_det.predictor.pixels import PixelReader
from swin_det.predictor.saved_model import SavedModel

_ONE = 2**11  # a weight of 1 in OpenCV's fixed-point resizing
_LUMA, _LUMA_ONE = (9798, 19235, 3735), 2**15  # OpenCV's weights of red, green and blue


def size_to_fit(saved: SavedModel) -> tuple[int, int]:
    """The long and the short side, if resizing to fit them is all that the pipeline does."""
    step: Any = next(iter(saved.resizing), None)
    is_usual = len(saved.resizing) == 1 and type(step).__name__ == "Resize" and step.scale
    if not (
        is_usual and step.keep_ratio and (step.backend, step.interpolation) == ("cv2", "bilinear")
    ):
        steps = ", ".join(type(step).__name__ for step in saved.resizing) or "no step"
        raise InputError(
            "--part end-to-end needs a test pipeline of one bilinear Resize with keep_ratio, and "
            f"this one has {steps}. --part detector leaves the resizing to you."
        )
    return max(step.scale), min(step.scale)


class Fit(nn.Module):
    """mmdet's `Resize`. Its doubles all have an axis: the exporter makes float32 of scalars."""

    def __init__(self, size: tuple[int, int], reader: PixelReader) -> None:
        super().__init__()
        self._size, self._reader = torch.tensor(size).double(), reader

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """[H, W, C] to floats [h, w, C], and the factors h / H and w / W."""
        if self._reader.color_type == "grayscale":
            luma = (image.int() * torch.tensor(_LUMA, dtype=torch.int32)).sum(2, keepdim=True)
            image = _divided(luma + _LUMA_ONE // 2, _LUMA_ONE)
        sides = torch.stack([torch.as_tensor(image.shape[axis]) for axis in (0, 1)]).double()
        long_and_short = torch.cat([sides.amax(0, keepdim=True), sides.amin(0, keepdim=True)])
        scale = (self._size / long_and_short).amin(0, keepdim=True)
        fitted = (sides * scale + 0.5).long().clamp(min=1).double()
        return _resized(image, sides, fitted, not self._reader.to_float32), (fitted / sides).float()


class EndToEndGraph(nn.Module):
    def __init__(self, saved: SavedModel) -> None:
        super().__init__()
        self.fit = Fit(size_to_fit(saved), saved.reader)
        self.rcnn, self._paste = RcnnGraph(saved.model, None), torch.jit.script(_one_by_one)

    def forward(self, image: Tensor, score: Tensor) -> tuple[Tensor, ...]:
        """[H, W, 3] RGB bytes and a minimum score, to what `RcnnGraph` gives."""
        height, width = image.shape[:2]
        resized, factors = self.fit(image)
        boxes, scores, labels, *masks = self.rcnn.detect(resized.permute(2, 0, 1)[None], score)
        boxes = boxes / factors[torch.tensor([1, 0, 1, 0])]
        found = torch.minimum(boxes.clamp(min=0), limits_of(height, width)), scores, labels
        if not masks:
            return found
        down, across = self.rcnn.paste_weights(boxes, masks[0], height, width)
        threshold = torch.tensor(float(self.rcnn.model.test_cfg.rcnn.mask_thr_binary))
        return *found, self._paste(down @ masks[0], across, threshold)[:-1]


def _one_by_one(tall: Tensor, across: Tensor, threshold: Tensor) -> Tensor:
    """As a loop, since all of a photo's masks at once would take gigabytes as floats."""
    masks = []
    for index in range(tall.size(0)):
        masks.append(tall[index] @ across[index] >= threshold)
    return torch.stack(masks)


def _resized(image: Tensor, sides: Tensor, fitted: Tensor, rounds: bool) -> Tensor:
    """[H, W, C] to floats [h, w, C], as `cv2.resize` does. ONNX's Resize rounds bytes otherwise,
    which is enough to tip a threshold."""
    (rows, downs), (columns, acrosses) = map(_taps, sides.split(1), fitted.split(1))
    if rounds:
        downs, acrosses = ([(w * _ONE).round().int() for w in each] for each in (downs, acrosses))
    blended = []
    for row, down in zip(rows, downs, strict=True):
        line = image.index_select(0, row)
        left, right = (line.index_select(1, each).to(down.dtype) for each in columns)
        line, down = left * acrosses[0][:, None] + right * acrosses[1][:, None], down[:, None, None]
        blended.append(_divided(_divided(line, 2**4) * down, 2**16) if rounds else line * down)
    total = blended[0] + blended[1]
    return _divided(total + 2, 4).float() if rounds else total


def _taps(before: Tensor, after: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """For each new pixel along an axis, the old ones on either side, and their weights."""
    centres = torch.arange(after.long()[0]).double() + 0.5  # type: ignore[call-overload]
    places = (centres * (after / before).reciprocal() - 0.5).float()
    first, last = places.floor(), before.float() - 1
    pixels = [torch.minimum((first + step).clamp(min=0), last).long() for step in (0, 1)]
    return pixels, [1 - (places - first), places - first]


def _divided(whole: Tensor, divisor: int) -> Tensor:
    return torch.div(whole, divisor, rounding_mode="trunc")
