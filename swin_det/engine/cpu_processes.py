"""Run `torchrun` jobs on CPUs. mmengine 0.10 takes every process to own a CUDA device."""

from typing import Any

import torch.distributed
from mmengine.device import get_device
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODEL_WRAPPERS
from torch import nn


def is_on_cpu(launcher: str) -> bool:
    return launcher == "pytorch" and get_device() == "cpu"


def join_if_on_cpu(launcher: str) -> None:
    """mmengine skips its own start-up once a process group exists."""
    if is_on_cpu(launcher) and not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")


def wrap(model: nn.Module, find_unused_parameters: bool, cfg: dict[str, Any] | None) -> nn.Module:
    """`cfg` is the config's `model_wrapper_cfg`."""
    usual: dict[str, Any] = dict(
        broadcast_buffers=False, find_unused_parameters=find_unused_parameters
    )
    # torch's SyncBN has no CPU kernel, so each process keeps its own batch statistics.
    usual |= dict(type="MMDistributedDataParallel", module=revert_sync_batchnorm(model))
    return MODEL_WRAPPERS.build(dict(cfg or {}), default_args=usual)
