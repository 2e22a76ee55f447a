"""From pixels to tokens, and from each stage's tokens to the next one's."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_det.models.block import new_linear
from swin_det.models.bypass import may_bypass
from swin_det.models.fused import fuses_norm, normed
from swin_det.models.spec import SwinSpec
from swin_det.ops.lean_linear import norm_linear, product_dtype
from swin_det.ops.windows import pad_amount


class PatchProjection(nn.Conv2d):
    """A convolution whose stride is its size, computed as the matrix product that it is.

    The result lies channels-last, and torch.compile can keep its backward free of the image size.
    """

    def forward(self, images: Tensor) -> Tensor:
        side = self.stride[0]
        cut = images.unflatten(3, (-1, side)).unflatten(2, (-1, side))  # [B, c, h, side, w, side]
        patches = cut.permute(0, 2, 4, 1, 3, 5).flatten(3)
        return F.linear(patches, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


class PatchEmbedding(nn.Module):
    def __init__(self, spec: SwinSpec) -> None:
        super().__init__()
        self.patch, self.attention = spec.strides[0], spec.attention
        self.proj = PatchProjection(spec.in_channels, spec.embed_dims, self.patch, self.patch)
        self.norm = spec.make_norm(spec.embed_dims) if spec.patch_norm else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        """[B, channels, H, W] to [B, ⌈H/patch⌉, ⌈W/patch⌉, C]."""
        height, width = images.shape[2:]
        padded = _pad(images, (0, pad_amount(width, self.patch), 0, pad_amount(height, self.patch)))
        return normed(self.attention, self.norm, self.proj(padded).permute(0, 2, 3, 1))


class PatchMerging(nn.Module):
    def __init__(self, spec: SwinSpec, width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.attention = spec.attention
        self.norms_after = spec.version == 2
        normed_width = 2 * width if self.norms_after else 4 * width
        self.norm = spec.make_norm(normed_width) if spec.patch_norm else nn.Identity()
        self.reduction = new_linear(4 * width, 2 * width, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        """[B, H, W, C] to [B, ⌈H/stride⌉, ⌈W/stride⌉, 2C]."""
        # Each side is made to hold the whole of its last 2x2 cell.
        bottom, right = (pad_amount(n, self.stride) + 2 - self.stride for n in maps.shape[1:3])
        maps = _pad(maps, (0, 0, 0, right, 0, bottom))
        if self.stride == 2:  # the same as below, with a far cheaper backward
            cells = maps.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 4, 2, 5)
        else:
            cells = maps.unfold(1, 2, self.stride).unfold(2, 2, self.stride).transpose(3, 5)
        cells = cells.flatten(3)  # in the official order: column, then row, then channel
        if self.norms_after:
            return normed(self.attention, self.norm, self.reduction(cells))
        layers = [(self.norm, nn.LayerNorm), (self.reduction, nn.Linear)]
        if self.attention == "reference" or not may_bypass(cells, layers):
            return self.reduction(self.norm(cells))
        if fuses_norm(self.attention, self.norm, cells):
            dtype = product_dtype(self.reduction.weight)
            return self.reduction(normed(self.attention, self.norm, cells, dtype))
        merged = norm_linear(cells.flatten(0, 2), cast(nn.LayerNorm, self.norm), self.reduction)
        return merged.unflatten(0, cells.shape[:3])


def _pad(maps: Tensor, amounts: tuple[int, ...]) -> Tensor:
    """Saves the copy where there is nothing to add, unless a graph would remember the choice."""
    is_recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return F.pad(maps, amounts) if is_recorded or any(amounts) else maps
