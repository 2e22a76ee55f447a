"""From pixels to tokens, and from each stage's tokens to the next one's."""

import torch.nn.functional as F
from torch import Tensor, nn

from swin_det.models.spec import SwinSpec


class PatchEmbedding(nn.Module):
    def __init__(self, spec: SwinSpec) -> None:
        super().__init__()
        self.patch = spec.strides[0]
        self.proj = nn.Conv2d(spec.in_channels, spec.embed_dims, self.patch, stride=self.patch)
        self.norm = spec.make_norm(spec.embed_dims) if spec.patch_norm else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        """[B, channels, H, W] to [B, ⌈H/patch⌉, ⌈W/patch⌉, C]."""
        height, width = images.shape[2:]
        padded = F.pad(images, (0, -width % self.patch, 0, -height % self.patch))
        return self.norm(self.proj(padded).permute(0, 2, 3, 1).contiguous())


class PatchMerging(nn.Module):
    def __init__(self, spec: SwinSpec, width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.norm = spec.make_norm(4 * width) if spec.patch_norm else nn.Identity()
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        """[B, H, W, C] to [B, ⌈H/stride⌉, ⌈W/stride⌉, 2C]."""
        # A side needs one more line when its last 2x2 cell starts on its last line.
        bottom, right = (int((side - 1) % self.stride == 0) for side in maps.shape[1:3])
        if bottom or right:
            maps = F.pad(maps, (0, 0, 0, right, 0, bottom))
        cells = maps.unfold(1, 2, self.stride).unfold(2, 2, self.stride)  # [B, h, w, C, row, col]
        # The official channel order: column, then row, then channel.
        return self.reduction(self.norm(cells.permute(0, 1, 2, 5, 4, 3).flatten(3)))
