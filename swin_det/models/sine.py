"""The fixed 2-D sine position embedding."""

from math import pi

import torch
from torch import Tensor, nn

from swin_det.errors import InputError


class SinePositionEmbedding(nn.Module):
    """Gives [B, 2·num_feats, H, W]: the y channels, then the x channels.

    A position is the running count of unpadded pixels along its axis, from 1. With `normalize`,
    `offset` is added, and it is divided by the last count and multiplied by `scale` (2π).
    """

    def __init__(
        self,
        num_feats: int = 128,
        temperature: float = 10000,
        normalize: bool = False,
        scale: float | None = None,
        eps: float = 1e-6,
        offset: float = 0.0,
    ) -> None:
        super().__init__()
        if not isinstance(num_feats, int) or num_feats < 1:
            raise InputError(f"num_feats={num_feats!r}: must be a positive integer.")
        if not temperature > 0:
            raise InputError(f"temperature={temperature!r}: must be above 0.")
        if not normalize and (scale is not None or offset):
            raise InputError(f"scale={scale} and offset={offset} take effect with normalize=True.")
        self.num_feats, self.temperature, self.normalize = num_feats, temperature, normalize
        self.scale, self.eps, self.offset = 2 * pi if scale is None else scale, eps, offset

    def forward(self, maps: Tensor, mask: Tensor | None = None) -> Tensor:
        """Takes maps [B, C, H, W], a mask [B, H, W] that is true on padding, or both."""
        if mask is None:
            mask = torch.zeros_like(maps[:, 0], dtype=torch.bool) if maps.ndim == 4 else maps
        if mask.ndim != 3 or mask.shape != (maps.shape[0], *maps.shape[-2:]):
            raise InputError(
                f"The input {tuple(maps.shape)} and its mask {tuple(mask.shape)} must be "
                "[B, C, H, W] and [B, H, W]."
            )
        channel = torch.arange(self.num_feats, device=mask.device)[:, None, None]
        wavelengths = self.temperature ** (channel // 2 * 2 / self.num_feats)
        halves = []
        for axis in (1, 2):
            positions = (mask == 0).cumsum(axis, dtype=torch.float32)  # [B, H, W]
            if self.normalize:
                last = positions.narrow(axis, -1, 1)
                positions = (positions + self.offset) / (last + self.eps) * self.scale
            angles = positions[:, None] / wavelengths
            halves.append(torch.where(channel % 2 == 0, angles.sin(), angles.cos()))
        return torch.cat(halves, dim=1)
