"""The sigmoid focal loss, which mmdet takes from mmcv on a GPU."""

from functools import partial

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from swin_det.compat.mmcv_ops.common import at_least_fp32, fill_gradients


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
