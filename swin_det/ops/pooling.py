"""RoIAlign for boxes that lie on many maps: all the levels of a batch, or its objects' masks."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.first_order import first_order_only
from swin_det.ops.kernels import with_kernel
from swin_det.ops.roi_align import Sampling, roi_align, roi_align_gradient


@with_kernel
def pool(pixels: Tensor, boxes: Tensor, maps: Tensor, size: int, ratio: int) -> Tensor:
    """Compute aligned RoIAlign with average pooling, which sums in fp32.

    Args:
        pixels: All the maps [P, C], one after another and each line by line.
        boxes: The boxes [K, 4], each in the pixels of its map.
        maps: For each box, its map's first row in `pixels`, its height and its width [K, 3].
        size: The side of the result.
        ratio: The samples along each side of a bin, or 0 for one to a pixel.

    Returns:
        The regions [K, size, size, C].
    """
    regions = pixels.new_empty(len(boxes), size, size, pixels.shape[1])
    sampling = Sampling((size, size), 1.0, ratio, True)
    for rows, sides, is_on_it, rois in _by_map(boxes, maps):
        one = pixels[rows].float().view(1, *sides, -1).permute(0, 3, 1, 2)
        regions[is_on_it] = roi_align(one, rois, sampling).to(pixels.dtype)
    return regions


@with_kernel
def pool_gradient(grad: Tensor, boxes: Tensor, maps: Tensor, count: int, ratio: int) -> Tensor:
    """Return the fp32 gradient [count, C] of `pool`'s pixels, from that of its regions."""
    sums = grad.new_zeros(count, grad.shape[3], dtype=torch.float32)
    sampling = Sampling((grad.shape[1], grad.shape[2]), 1.0, ratio, True)
    for rows, sides, is_on_it, rois in _by_map(boxes, maps):
        sums[rows] = roi_align_gradient(grad[is_on_it].float(), rois, sides, sampling)
    return sums


def _by_map(boxes: Tensor, maps: Tensor) -> Iterator[tuple[slice, torch.Size, Tensor, Tensor]]:
    """Yield each map's rows and sides, which boxes [K] lie on it, and those as RoIs [k, 5]."""
    for first, height, width in maps.unique(dim=0).tolist():
        is_on_it = maps[:, 0] == first
        rois = F.pad(boxes[is_on_it], (1, 0))
        yield slice(first, first + height * width), torch.Size([height, width]), is_on_it, rois


def differentiable_pool(
    pixels: Tensor, boxes: Tensor, maps: Tensor, size: int, ratio: int
) -> Tensor:
    """Return `pool` of these, with a gradient for the pixels."""
    return _Pool.apply(pixels, boxes, maps, size, ratio)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pixels: Tensor, boxes: Tensor, maps: Tensor, size: int, ratio: int
    ) -> Tensor:
        ctx.save_for_backward(boxes, maps)
        ctx.settings = len(pixels), ratio
        return pool(pixels, boxes, maps, size, ratio)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradient: Any = pool_gradient
        if torch.are_deterministic_algorithms_enabled():  # the kernel adds in any order
            gradient = gradient.__wrapped__
        return gradient(grad, *ctx.saved_tensors, *ctx.settings), None, None, None, None


@with_kernel
def pool_masks(masks: Tensor, crops: Tensor, boxes: Tensor, sides: Tensor, size: int) -> Tensor:
    """Compute the share of each bin that an object's mask covers, as mmdet's mask targets do.

    Args:
        masks: The bytes of all masks, each cropped to its extent and laid out line by line.
        crops: For each box, its mask's first byte, left, top, width and height [K, 5].
        boxes: The boxes [K, 4], which lie within their images.
        sides: For each box, the width and the height of its image [K, 2].
        size: The side of the result.

    Returns:
        The shares [K, size, size].
    """
    shares = boxes.new_zeros(len(boxes), size, size)
    for share, box, limits, crop in zip(shares, boxes, sides.tolist(), crops.tolist(), strict=True):
        first, left, top, width, height = crop
        if (box[2:] <= box[:2]).any():
            continue
        across, x_samples = _sample_weights(box[0], box[2], int(limits[0]), size)
        down, y_samples = _sample_weights(box[1], box[3], int(limits[1]), size)
        mask = masks[first : first + width * height].view(height, width).double()
        covered = down[:, top : top + height] @ mask @ across[:, left : left + width].T
        share.copy_(covered / (x_samples * y_samples))
    return shares


def _sample_weights(start: Tensor, end: Tensor, side: int, size: int) -> tuple[Tensor, int]:
    """Return each bin's weight on each pixel of one axis [size, side], and a bin's samples.

    The weights are sums in fp64, so that a bin that is exactly half covered comes out so.
    """
    step = ((end - 0.5) - (start - 0.5)) / size
    samples = max(int(step.ceil()), 1)
    bins, numbers = (torch.arange(count, device=start.device) for count in (size, samples))
    places = start - 0.5 + bins[:, None] * step + (numbers + 0.5) * step / samples
    places = places.clamp(0, side - 1).double()
    weights, low = places.new_zeros(size, side + 1), places.long()
    weights.scatter_add_(1, low, 1 - places.frac()).scatter_add_(1, low + 1, places.frac())
    return weights, samples
