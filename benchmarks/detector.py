"""Whole detectors: ours as shipped, against mmdet's own backbone, heads and optimizer with the same
weights. Both take NMS from torchvision; mmdet's takes RoIAlign from there too, and deformable
attention from mmcv's torch version."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from multiprocessing import get_context
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

from benchmarks import memory
from benchmarks.backbone import Setup, as_row
from benchmarks.timing import Run, in_turn
from swin_det.batched.packing import PACKED, Packer
from swin_det.batched.support import obstacle
from swin_det.choices import Plan
from swin_det.compat import mmcv_ops
from swin_det.config.apply import apply
from swin_det.config.loading import load_config
from swin_det.config.runtime import execution_on, fuse_adamw
from swin_det.engine.guard import DivergenceGuard
from swin_det.engine.message_hub import DeferringHub
from swin_det.engine.steps import make_step
from swin_det.inference.torch_predictor.predictor import Running, TorchPredictor, as_list
from swin_det.inference.torch_predictor.saved_model import SavedModel
from swin_det.planning.building import build_model
from swin_det.plugin.detectors import plain_name
from swin_det.plugin.param_groups import merge_groups

from mmcv.ops import multi_scale_deform_attn
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks

CONFIGS = {
    "mask-rcnn": "mask_rcnn_swin_t",
    "cascade": "cascade_mask_rcnn_swin_t",
    "lite": "mask_rcnn_swin_t_lite",
    "dino": "dino_swin_t",
    "mask2former": "mask2former_swin_t",
}
Step = Callable[[int, Any], object]  # takes its number and a batch

_NAMES, _BATCHES = ("ours", "mmdet"), 4
_OBJECTS = 7  # about COCO's mean for an image
_SHARED = {"drop_path_rate", "out_indices", "frozen_stages"}  # of the backbone's arguments
_MMCVS_ATTENTION = "multi_scale_deformable_attn_pytorch"


def whole_detector(setup: Setup, config: str, train: bool, amp: bool = False) -> dict[str, str]:
    return as_row(in_turn(contenders(setup, config, train, amp), setup.rounds))


def config_for(config: str, amp: bool) -> Config:
    init_default_scope("mmdet")
    cfg = load_config(config)
    if "rcnn" in cfg.model.test_cfg:  # untrained heads find nothing over the usual threshold
        cfg.model.test_cfg.rcnn.score_thr = 0.0
    cfg.model.data_preprocessor.pop("batch_augments", None)  # they would change the size
    cfg.model.backbone = {k: v for k, v in cfg.model.backbone.items() if k in _SHARED}
    cfg.optim_wrapper.optimizer.lr = 1e-7  # so that the two keep doing the same work
    if amp:
        cfg.optim_wrapper.type = "mmdet.MixedPrecisionOptimWrapper"
    return cfg


def build_ours(cfg: Config, attention: str) -> Any:
    backbone = dict(cfg.model.backbone, type="SwinBackbone", attention=attention)
    return revert_sync_batchnorm(build_model({**cfg.model, "backbone": backbone}))


def build_mmdets(cfg: Config) -> Any:
    backbone = dict(cfg.model.backbone, type="SwinTransformer")
    stock = dict(type=plain_name(cfg.model.type), backbone=backbone)
    return revert_sync_batchnorm(build_model({**cfg.model, **stock}))


def training_step(model: Any, cfg: Config, execution: str) -> Step:
    """Return our step as `train` runs it, with its optimizer and its guard."""
    wrapper = build_optim_wrapper(model, apply(cfg, Plan(edits=(fuse_adamw,))).optim_wrapper)
    wrapper.message_hub = DeferringHub("benchmarks")
    merge_groups(wrapper.optimizer)
    logger = logging.getLogger("benchmarks")
    step = make_step(model, wrapper, execution, logger)
    return DivergenceGuard(step, model, wrapper, logger).run_step


def mmdets_training_step(model: Any, cfg: Config) -> Step:
    options = deepcopy(cfg.optim_wrapper)
    options.optimizer.pop("fused", None)
    wrapper = build_optim_wrapper(model, options)
    return lambda number, batch: model.train_step(batch, wrapper)


def contenders(
    setup: Setup, config: str, train: bool, amp: bool = False, names: Sequence[str] = _NAMES
) -> dict[str, Run]:
    cfg = config_for(config, amp)
    models = dict(ours=build_ours(cfg, setup.attention), mmdet=build_mmdets(cfg))
    models["mmdet"].init_weights()
    models["ours"].load_state_dict(models["mmdet"].state_dict())
    execution = execution_on(torch.device(setup.device).type, setup.execution)

    def run(step: Step, batches: list[Any], is_ours: bool, number: int) -> None:
        torch.manual_seed(number)
        with torch.set_grad_enabled(train), nullcontext() if is_ours else _mmcvs_attention():
            step(number, batches[number % len(batches)])

    runs: dict[str, Run] = {}
    for name in names:
        model = models[name].to(setup.device)
        model.train(train)
        # A run's data workers make the batches, and pack ours, while the step goes on.
        torch.manual_seed(0)
        batches = [random_batch(setup.batch, setup.size) for _ in range(_BATCHES)]
        if not train and name == "mmdet":
            step: Step = partial(_predict, model)
        elif not train:
            predictor = TorchPredictor(SavedModel(model, cfg.model), Running(execution))
            step = partial(_predict_as_users_do, predictor)
        elif name == "mmdet":
            step = mmdets_training_step(model, cfg)
        else:
            step = training_step(model, cfg, execution)
            if execution != "stock" and obstacle(model) is None:
                batches = [packed(model, batch) for batch in batches]
        runs[name] = partial(run, step, batches, name == "ours")
    return runs


def _predict(model: Any, number: int, batch: Any) -> None:
    model.test_step(batch)


def _predict_as_users_do(predictor: TorchPredictor, number: int, batch: Any) -> None:
    """Unlike mmdet's, this includes bringing the masks to the host."""
    predictor.predict_batch(batch, as_list)


@contextmanager
def _mmcvs_attention() -> Iterator[None]:
    """Put mmcv's own back: its CUDA kernel if it is compiled, and else its torch version."""
    module = multi_scale_deform_attn
    function, in_torch = module.MultiScaleDeformableAttnFunction, getattr(module, _MMCVS_ATTENTION)
    with (
        patch.object(module, _MMCVS_ATTENTION, in_torch.__wrapped__),
        patch.object(function, "apply", function.apply.__wrapped__),
        patch.object(module, "IS_CUDA_AVAILABLE", not mmcv_ops.is_supplied()),
    ):
        yield


def training_peak(setup: Setup, config: str, amp: bool = False) -> dict[str, str]:
    """A new process for each, since an allocator keeps what an earlier model took."""
    peaks = {}
    for name in _NAMES:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            peaks[name] = process.submit(_peak, setup, config, amp, name).result()
    return memory.as_row(peaks)


def _peak(setup: Setup, config: str, amp: bool, name: str) -> int:
    """Bytes beyond the weights, in three steps: later ones have the optimizer's state too."""
    run = contenders(setup, config, True, amp, [name])[name]
    return memory.growth(lambda: [run(number) for number in range(3)], setup.device)


def random_batch(images: int, size: tuple[int, int]) -> dict[str, Any]:
    height, width = size
    corners = torch.rand(_OBJECTS, 2) * 0.6
    boxes = torch.cat([corners, corners + 0.05 + torch.rand(_OBJECTS, 2) * 0.35], dim=1)
    boxes *= torch.tensor([width, height] * 2)
    masks = np.zeros((_OBJECTS, *size), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.int().tolist(), strict=True):
        mask[top:bottom, left:right] = 1
    sample = DetDataSample(metainfo=dict(img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0)))
    sample.gt_instances = InstanceData(
        bboxes=boxes, labels=torch.arange(_OBJECTS), masks=BitmapMasks(masks, *size)
    )
    return dict(
        inputs=list(torch.randint(256, (images, 3, *size), dtype=torch.uint8)),
        data_samples=[sample.clone() for _ in range(images)],
    )


def packed(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
    """Return the batch as a run's loader gives it to the batched step."""
    tensors = Packer.of(model).pack(batch)
    return batch | {PACKED: tensors.pinned() if next(model.parameters()).is_cuda else tensors}
