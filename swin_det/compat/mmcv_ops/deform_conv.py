"""Deformable convolutions, plain and modulated. Unnamed arguments are mmcv's scratch space."""

from collections.abc import Mapping
from math import prod

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from swin_det.compat.mmcv_ops.common import at_least_fp32

# Stride, padding and dilation, each as height then width, under mmcv's two sets of names
_PLAIN = ("dH", "dW", "padH", "padW", "dilationH", "dilationW")
_MODULATED = ("stride_h", "stride_w", "pad_h", "pad_w", "dilation_h", "dilation_w")


def _convolve(
    maps: Tensor,  # [B, C, H, W]
    offsets: Tensor,  # [B, groups·kh·kw·2, h, w], y before x
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    options: Mapping[str, int],
) -> Tensor:
    geometry = [options[name] for name in (_PLAIN if mask is None else _MODULATED)]
    tensors = [None if t is None else at_least_fp32(t) for t in (maps, offsets, weight, bias, mask)]
    pairs = (geometry[0:2], geometry[2:4], geometry[4:6])
    return torchvision.ops.deform_conv2d(*tensors[:4], *pairs, mask=tensors[4])


def _gradients(
    grad: Tensor,
    maps: Tensor,
    offsets: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    options: Mapping[str, int],
) -> tuple[Tensor, ...]:
    """Of the maps, the weight, the offsets, the mask and the bias."""
    geometry = [options[name] for name in (_PLAIN if mask is None else _MODULATED)]
    unused_mask, bias = maps.new_zeros(len(maps), 1), weight.new_zeros(len(weight))
    tensors = (grad, maps, weight, offsets, unused_mask if mask is None else mask, bias)
    groups = (options["group"], options["deformable_group"])
    # torchvision has no public name for its backward kernel.
    backward = torch.ops.torchvision._deform_conv2d_backward
    gradients = backward(*map(at_least_fp32, tensors), *geometry, *groups, mask is not None)
    gradients[2].masked_fill_(_is_off_the_map(offsets, weight.shape[2:], geometry), 0)
    return gradients


def _is_off_the_map(offsets: Tensor, kernel: torch.Size, geometry: list[int]) -> Tensor:
    """Which offsets belong to a tap at -1 or before. At exactly -1, where a new layer's edge taps
    lie, mmcv takes the slope outside the map, 0, and torchvision the one inside."""
    moves = at_least_fp32(offsets).unflatten(1, (-1, *kernel, 2))  # [B, groups, kh, kw, 2, h, w]
    starts = []
    for axis, (stride, padding, dilation) in enumerate((geometry[::2], geometry[1::2])):
        taps = torch.arange(kernel[axis], device=offsets.device)[:, None] * dilation - padding
        starts.append(taps + torch.arange(offsets.shape[2 + axis], device=offsets.device) * stride)
    rows = moves[..., 0, :, :] + starts[0][:, None, :, None]
    columns = moves[..., 1, :, :] + starts[1][:, None]
    return ((rows <= -1) | (columns <= -1)).unsqueeze(4).expand_as(moves).reshape(offsets.shape)


def deform_conv_forward(*tensors: Tensor, **options: int) -> None:
    maps, weight, offsets, output, *_ = tensors
    output.copy_(_convolve(maps, offsets, weight, None, None, options))


def deform_conv_backward_input(*tensors: Tensor, **options: int) -> None:
    maps, offsets, grad, grad_maps, grad_offsets, weight, _ = tensors
    gradients = _gradients(grad, maps, offsets, weight, None, options)
    grad_maps.copy_(gradients[0])
    grad_offsets.copy_(gradients[2])


def deform_conv_backward_parameters(*tensors: Tensor, **options: int) -> None:
    maps, offsets, grad, grad_weight, *_ = tensors
    # A weight's gradient does not depend on its value, so any tensor of its shape will do.
    grad_weight.copy_(_gradients(grad, maps, offsets, grad_weight, None, options)[1])


def modulated_deform_conv_forward(*tensors: Tensor, with_bias: bool, **options: int) -> None:
    maps, weight, bias, _, offsets, mask, output, _ = tensors
    offsets, mask = _as_read(offsets, output), _as_read(mask, output)
    output.copy_(_convolve(maps, offsets, weight, bias if with_bias else None, mask, options))


def modulated_deform_conv_backward(*tensors: Tensor, with_bias: bool, **options: int) -> None:
    maps, weight, _, _, offsets, mask, _ = tensors[:7]
    grad_maps, grad_weight, grad_bias, grad_offsets, grad_mask, grad = tensors[7:]
    targets = (grad_maps, grad_weight, grad_offsets, grad_mask, *[grad_bias] * with_bias)
    gradients = _gradients(
        grad, maps, _as_read(offsets, grad), weight, _as_read(mask, grad), options
    )
    for target, gradient in zip(targets, gradients, strict=False):
        rows = gradient.reshape(len(target), -1)
        target.copy_(F.pad(rows, (0, target[0].numel() - rows.shape[1])).view(target.shape))


def _as_read(values: Tensor, output: Tensor) -> Tensor:
    """mmcv's kernel reads each image's offsets and mask from their start, as if they had the
    output's size. DyHead passes larger ones, and its published weights were trained that way."""
    shape = (values.shape[1], *output.shape[2:])
    return values.flatten(1)[:, : prod(shape)].unflatten(1, shape)
