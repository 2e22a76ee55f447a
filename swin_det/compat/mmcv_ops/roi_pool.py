"""RoIPool and deformable RoI pooling: maps [B, C, H, W] and RoIs [K, 5] to [K, C, h, w]."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.compat.mmcv_ops.common import at_least_fp32, fill_gradients


def roi_pool_forward(
    maps: Tensor, rois: Tensor, output: Tensor, argmax: Tensor, spatial_scale: float, **_: int
) -> None:
    """torchvision rounds a box and mmcv does not, so each bin goes to it as a box of its own."""
    maps, rois, (count, channels, *bins) = at_least_fp32(maps), at_least_fp32(rois), output.shape
    start, end = rois[:, 1:3] * spatial_scale, (rois[:, 3:] + 1) * spatial_scale
    corner_x, corner_y = (torch.arange(n, device=rois.device) for n in reversed(bins))
    cells = torch.stack(torch.meshgrid(corner_x, corner_y, indexing="xy"), -1).flatten(0, 1)
    size = ((end - start) / rois.new_tensor(bins[::-1]))[:, None]  # [K, 1, 2]
    limit = rois.new_tensor(maps.shape[:1:-1])
    first = (cells * size + start[:, None]).floor().clamp(min=0).minimum(limit)  # [K, h·w, 2]
    past = ((cells + 1) * size + start[:, None]).ceil().clamp(min=0).minimum(limit)
    boxes = torch.cat([rois[:, None, :1].expand(-1, len(cells), 1), first, past - 1], -1)
    # Its public function keeps the places of the maxima to itself.
    pooled = torch.ops.torchvision.roi_pool(maps, boxes.flatten(0, 1).to(maps.dtype), 1.0, 1, 1)
    is_empty = ((past <= first) | (size <= 0)).any(-1, keepdim=True)
    for target, values, nothing in zip((output, argmax), pooled, (0, -1), strict=True):
        values = values.view(count, len(cells), channels).masked_fill(is_empty, nothing)
        target.copy_(values.mT.reshape(target.shape))


def roi_pool_backward(
    grad: Tensor, rois: Tensor, argmax: Tensor, grad_maps: Tensor, **_: Any
) -> None:
    roi, channel, *_bin = where = (argmax >= 0).nonzero(as_tuple=True)
    places = (rois[roi, 0].long(), channel, argmax[where].long())
    grad_maps.flatten(2).index_put_(places, grad[where], accumulate=True)


def _shifted_bins(
    maps: Tensor,
    offsets: Tensor | None = None,  # [K, 2, h, w], x before y, as fractions of the box's sides
    *,
    rois: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> Tensor:
    """RoIAlign in which each bin is moved by its own offset."""
    rois, bins = rois.to(maps.dtype), maps.new_tensor([pooled_width, pooled_height])
    sides = ((rois[:, 3:] - rois[:, 1:3]) * spatial_scale)[:, None, None]  # [K, 1, 1, 2]
    cells = _grid(pooled_width, pooled_height, maps)
    corners = (rois[:, None, None, 1:3] * spatial_scale - 0.5) + cells * sides / bins
    if offsets is not None:
        corners = corners + gamma * sides * offsets.permute(0, 2, 3, 1)  # [K, h, w, 2]
    samples = (sides / bins).ceil()[:, 0, 0]
    samples = samples.fill_(sampling_ratio) if sampling_ratio > 0 else samples
    kinds = torch.cat([rois[:, :1], samples], 1).long()
    output = maps.new_zeros(len(rois), maps.shape[1], pooled_height, pooled_width)
    output = output + maps.flatten()[:0].sum() + corners[:0].sum()  # a gradient even with no RoIs
    for kind in kinds[(samples > 0).all(1)].unique(dim=0):
        (image, across, down), chosen = kind.tolist(), (kinds == kind).all(1)
        within = (_grid(across, down, maps).flatten(0, 1) + 0.5) / kind[1:]  # [samples, 2]
        points = corners[chosen, ..., None, :] + within * (sides / bins)[chosen, None]
        output[chosen] = _bilinear(maps[image], points).mean(-1).transpose(0, 1).to(output.dtype)
    return output


def _grid(across: int, down: int, like: Tensor) -> Tensor:
    """[down, across, 2], x before y."""
    steps = [torch.arange(count).to(like) for count in (across, down)]
    return torch.stack(torch.meshgrid(steps, indexing="xy"), -1)


def _bilinear(image: Tensor, points: Tensor) -> Tensor:
    """[C, H, W] at [..., 2] to [C, ...]. The edge reaches a pixel further, and then comes zero."""
    size = points.new_tensor(image.shape[:0:-1])
    grid = (2 * points / (size - 1).clamp(min=1) - 1).reshape(1, -1, 1, 2)
    values = F.grid_sample(image[None], grid, padding_mode="border", align_corners=True)
    return values.view(-1, *points.shape[:-1]) * ((points >= -1) & (points <= size)).all(-1)


def deform_roi_pool_forward(
    maps: Tensor, rois: Tensor, offsets: Tensor, output: Tensor, **options: Any
) -> None:
    moves = at_least_fp32(offsets) if offsets.numel() else None
    output.copy_(_shifted_bins(at_least_fp32(maps), moves, rois=rois, **options))


def deform_roi_pool_backward(*tensors: Tensor, **options: Any) -> None:
    grad, maps, rois, offsets, *gradients = tensors
    inputs = [maps, offsets] if offsets.numel() else [maps]
    pool = partial(_shifted_bins, rois=rois, **options)
    fill_gradients(pool, inputs, grad, gradients[: len(inputs)])
