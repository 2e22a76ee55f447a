"""The fixed 2-D sine position embedding."""

from math import pi

import torch
from torch import Tensor, nn

from swin_det.errors import InputError


class SinePositionEmbedding(nn.Module):
    """The fixed two-dimensional sine position embedding, equal to mmdet's.

    A position is the running count of unpadded pixels along its axis, from 1.

    Args:
        num_feats: The channels for each of the two axes.
        temperature: The base of the wavelengths, which grow geometrically from 2π.
        normalize: Whether to divide positions by the last one, and multiply them by `scale`.
        scale: The range of normalised positions. Default: 2π.
        eps: What is added to the divisor in normalising.
        offset: What is added to positions before they are normalised.

    Example:
        >>> SinePositionEmbedding(128, normalize=True)(torch.randn(1, 768, 21, 42)).shape
        torch.Size([1, 256, 21, 42])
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
        """Compute the embedding for a batch of maps.

        Args:
            maps: Feature maps `[B, C, H, W]`, of which only the size counts, or the mask alone.
            mask: `[B, H, W]`, true on padding. Default: nothing is padding.

        Returns:
            `[B, 2 * num_feats, H, W]`, with the channels for y before those for x.
        """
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
