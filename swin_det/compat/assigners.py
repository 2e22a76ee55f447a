"""Workarounds for those of mmdet 3.3's assigners that go wrong on a GPU."""

from typing import Any

import torch
from torch import nn

from mmdet.models.task_modules import HungarianAssigner, PointAssigner


class Fp32HungarianAssigner(HungarianAssigner):
    """Under autocast, mmdet's sums a mask's costs in 16 bits, where they overflow or tie."""

    def assign(self, pred_instances: Any, gt_instances: Any, *others: Any, **options: Any) -> Any:
        with torch.autocast(gt_instances.labels.device.type, enabled=False):
            widened = pred_instances.new()
            for name, value in pred_instances.items():
                is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
                widened[name] = value.float() if is_float else value
            return super().assign(widened, gt_instances, *others, **options)


class SameDevicePointAssigner(PointAssigner):
    """mmdet's makes one tensor on the host, and then indexes it with a GPU's flags."""

    def assign(self, pred_instances: Any, *others: Any, **options: Any) -> Any:
        with torch.device(pred_instances.priors.device):
            return super().assign(pred_instances, *others, **options)


_MENDED = {HungarianAssigner: Fp32HungarianAssigner, PointAssigner: SameDevicePointAssigner}


def adapt_assigners(detector: nn.Module) -> None:
    for module in detector.modules():
        for value in vars(module).values():
            for part in value if isinstance(value, list) else [value]:
                if type(part) in _MENDED:
                    part.__class__ = _MENDED[type(part)]
