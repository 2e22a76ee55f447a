"""The focal losses. mmdet takes the sigmoid one from mmcv on a GPU."""

from functools import partial

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from swin_det.compat.mmcv_ops.common import at_least_fp32, fill_gradients

_TINY = torch.finfo(torch.float32).tiny


def _loss(logits: Tensor, labels: Tensor, weight: Tensor, gamma: float, alpha: float) -> Tensor:
    """Logits [K, classes] to losses of that shape. The label `classes` is the background."""
    targets = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
    loss = torchvision.ops.sigmoid_focal_loss(logits, targets.to(logits.dtype), alpha, gamma)
    return loss * F.pad(weight, (0, 1), value=1)[labels, None] if weight.numel() else loss


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    output.copy_(_loss(at_least_fp32(logits), labels, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, grad_logits: Tensor, gamma: float, alpha: float
) -> None:
    loss = partial(_loss, labels=labels, weight=weight, gamma=gamma, alpha=alpha)
    fill_gradients(loss, [logits], torch.ones_like(logits), [grad_logits])


def _softmax_loss(
    log_softmax: Tensor, labels: Tensor, weight: Tensor, gamma: float, alpha: float
) -> Tensor:
    """[K, classes] to [K]. A negative label is ignored."""
    known = labels.clamp(min=0)
    right = log_softmax.gather(1, known[:, None])[:, 0]
    loss = -alpha * (1 - right.exp()).clamp(min=_TINY) ** gamma * right * (labels >= 0)
    return loss * weight[known] if weight.numel() else loss


def _log(softmax: Tensor) -> Tensor:
    return at_least_fp32(softmax).clamp(min=_TINY).log()


def softmax_focal_loss_forward(*tensors: Tensor, gamma: float, alpha: float) -> None:
    softmax, labels, weight, output = tensors
    output.copy_(_softmax_loss(_log(softmax), labels, weight, gamma, alpha))


def softmax_focal_loss_backward(*tensors: Tensor, gamma: float, alpha: float) -> None:
    """The gradient is that of the logits, for which the softmax's logarithm can stand."""
    softmax, labels, weight, per_row, grad_logits = tensors

    def loss(logits: Tensor) -> Tensor:
        return _softmax_loss(logits.log_softmax(1), labels, weight, gamma, alpha)

    fill_gradients(loss, [_log(softmax)], torch.ones_like(per_row), [grad_logits])
