"""RoIAlign with average pooling, as one weighted sum of rows of channels for each output bin.

A bin averages bilinear samples on a grid. Along each axis that comes to one weight for each of the
few pixels that the bin touches, so neighbouring samples share their reads.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.first_order import first_order_only


class Sampling(NamedTuple):
    size: tuple[int, int]  # the output's height and width
    scale: float  # of the map, to the image
    ratio: int  # samples along each side of a bin; 0 for one to a pixel
    aligned: bool


def roi_align(maps: Tensor, rois: Tensor, sampling: Sampling) -> Tensor:
    """Maps [B, C, H, W] and RoIs [K, 5] (image, x1, y1, x2, y2) to [K, h, w, C], as torchvision's
    does. Both passes are deterministic on any device."""
    pixels = maps.permute(0, 2, 3, 1).reshape(-1, maps.shape[1])
    bins = _WeightedSums.apply(
        pixels, *_taps(rois.detach().to(maps.dtype), maps.shape[2:], sampling)
    )
    return bins.view(len(rois), *sampling.size, maps.shape[1])


def roi_align_gradient(grad: Tensor, rois: Tensor, sides: torch.Size, sampling: Sampling) -> Tensor:
    """Return the gradient [H·W, C] of one image's map, from that of its regions [K, h, w, C]."""
    return _spread(grad.flatten(0, 2), sides.numel(), *_taps(rois, sides, sampling))


class _WeightedSums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pixels: Tensor, sources: Tensor, weights: Tensor, counts: Tensor
    ) -> Tensor:
        ctx.save_for_backward(sources, weights, counts)
        ctx.pixel_count = len(pixels)
        return _sum_runs(pixels, sources, weights, counts)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _spread(grad, ctx.pixel_count, *ctx.saved_tensors), None, None, None


def _spread(
    grad: Tensor, pixel_count: int, sources: Tensor, weights: Tensor, counts: Tensor
) -> Tensor:
    """Return the pixels' gradient from that of the bins."""
    order = sources.argsort(stable=True)
    bins = torch.repeat_interleave(counts)[order]
    uses = torch.bincount(sources, minlength=pixel_count)
    return _sum_runs(grad.contiguous(), bins, weights[order], uses)


def _sum_runs(rows: Tensor, indices: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    starts = counts.cumsum(0) - counts
    return F.embedding_bag(indices, rows.detach(), starts, mode="sum", per_sample_weights=weights)


def _taps(rois: Tensor, size: torch.Size, sampling: Sampling) -> tuple[Tensor, Tensor, Tensor]:
    """Each bin's pixels and their weights, one bin after another, and how many each has."""
    corners = (rois[:, 1:] * sampling.scale - 0.5 * sampling.aligned).nan_to_num(0, 0, 0)
    (y_first, y_counts, y_weights), (x_first, x_counts, x_weights) = (
        _along_axis(
            corners[:, 1 - axis], corners[:, 3 - axis], size[axis], sampling.size[axis], sampling
        )
        for axis in (0, 1)
    )
    # A run is one line of pixels within one bin.
    shape = (len(rois), *sampling.size)
    lines, widths = (
        y_counts[:, :, None].expand(shape).flatten(),
        x_counts[:, None].expand(shape).flatten(),
    )
    bin_of_run, dy = _expanded(lines)
    y_bin = bin_of_run // shape[2]  # into [K·h]
    x_bin = y_bin // shape[1] * shape[2] + bin_of_run % shape[2]  # into [K·w]
    y = (rois[:, :1].long() * size[0] + y_first).flatten()[y_bin] + dy
    run_starts, run_weights = (
        y * size[1] + x_first.flatten()[x_bin],
        y_weights.flatten(0, 1)[y_bin, dy],
    )
    run, dx = _expanded(widths[bin_of_run])
    weights = run_weights[run] * x_weights.flatten()[(x_bin * x_weights.shape[2])[run] + dx]
    return run_starts[run] + dx, weights, lines * widths


def _expanded(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For groups of these sizes laid end to end: each member's group, and its place within it."""
    groups = torch.repeat_interleave(counts)
    return groups, torch.arange(len(groups), device=counts.device) - (counts.cumsum(0) - counts)[
        groups
    ]


def _along_axis(
    starts: Tensor, ends: Tensor, side: int, bins: int, sampling: Sampling
) -> tuple[Tensor, Tensor, Tensor]:
    """Each bin's first pixel and number of pixels [K, bins], and their weights [K, bins, most]."""
    lengths = ends - starts if sampling.aligned else (ends - starts).clamp(min=1)
    step = (lengths / bins)[:, None, None]
    samples = torch.full_like(step, sampling.ratio) if sampling.ratio > 0 else step.ceil()
    numbers = torch.arange(max(int(samples.max()), 1), device=starts.device)
    origins = starts[:, None, None] + torch.arange(bins, device=starts.device)[:, None] * step
    places = origins + (numbers + 0.5) * step / samples.clamp(min=1)  # [K, bins, samples]
    is_used = (numbers < samples) & (places >= -1) & (places <= side)
    places = places.clamp(0, side - 1)
    low = places.long()
    high = (low + 1).clamp(max=side - 1)
    first = torch.where(is_used, low, side - 1).amin(2, keepdim=True)
    spans = torch.where(is_used, high - first + 1, 0).amax(2)
    weights = places.new_zeros(*spans.shape, max(int(spans.max()), 1))
    share = is_used / samples.clamp(min=1)
    for pixel, part in ((low, 1 - (places - low)), (high, places - low)):
        weights.scatter_add_(2, (pixel - first) * is_used, part * share)
    return first[..., 0], spans, weights
