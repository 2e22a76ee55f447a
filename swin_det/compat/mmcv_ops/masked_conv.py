"""The two halves of a convolution that is computed at K chosen places only, for inference."""

import torch.nn.functional as F
from torch import Tensor


def masked_im2col_forward(
    maps: Tensor,  # [1, C, H, W]
    rows: Tensor,  # [K]
    columns: Tensor,  # [K]
    patches: Tensor,  # [C·kh·kw, K]
    kernel_h: int,
    kernel_w: int,
    pad_h: int,
    pad_w: int,
) -> None:
    padded = F.pad(maps[0], (pad_w, kernel_w, pad_h, kernel_h))
    around = padded.unfold(1, kernel_h, 1).unfold(2, kernel_w, 1)[:, rows, columns]
    patches.copy_(around.permute(0, 2, 3, 1).flatten(0, 2))


def masked_col2im_forward(
    values: Tensor, rows: Tensor, columns: Tensor, output: Tensor, **sizes: int
) -> None:
    """Values [C, K] into `output` [1, C, H, W]."""
    output[0][:, rows, columns] = values.to(output.dtype)
