"""The ops that take a few lines each: masked convolution and `MMSyncBN`."""

import torch.nn.functional as F
from torch import Tensor

_OVER = (0, 2)


# The two halves of a convolution that is computed at K chosen places only, for inference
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


# `MMSyncBN`'s arithmetic on maps [B, C, pixels]. mmcv sums across processes between the steps.
def sync_bn_forward_mean(maps: Tensor, mean: Tensor) -> None:
    mean.copy_(maps.float().mean(_OVER))


def sync_bn_forward_var(maps: Tensor, mean: Tensor, variance: Tensor) -> None:
    variance.copy_((maps - mean[:, None]).square().mean(_OVER))


def sync_bn_forward_output(*tensors: Tensor, eps: float, momentum: Tensor, group_size: int) -> None:
    maps, mean, variance, weight, bias, running_mean, running_var, normed, std, output = tensors
    std.copy_((variance + eps).sqrt())
    normed.copy_((maps - mean[:, None]) / std[:, None])
    output.copy_(normed if weight is None else normed * weight[:, None] + bias[:, None])
    if running_mean is not None:
        count = maps.shape[0] * maps.shape[2] * group_size
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * (count / (count - 1) if count > 1 else 1), momentum)


def sync_bn_backward_param(
    grad: Tensor, normed: Tensor, grad_weight: Tensor, grad_bias: Tensor
) -> None:
    grad_weight.copy_((grad * normed).sum(_OVER))
    grad_bias.copy_(grad.float().sum(_OVER))


def sync_bn_backward_data(*tensors: Tensor) -> None:
    grad, weight, grad_weight, grad_bias, normed, std, grad_maps = tensors
    through_statistics = grad_weight[:, None] * normed + grad_bias[:, None]
    count = grad.shape[0] * grad.shape[2]
    grad_maps.copy_((grad - through_statistics / count) * (weight / std)[:, None])
