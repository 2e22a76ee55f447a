"""`MMSyncBN`'s arithmetic on maps [B, C, pixels]. mmcv sums across processes between the steps."""

from torch import Tensor

_OVER = (0, 2)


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
