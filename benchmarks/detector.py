"""Whole detectors: ours as shipped, against mmdet's own backbone, heads and optimizer with the same
weights. Both take NMS from torchvision; mmdet's takes RoIAlign from there too, and deformable
attention from mmcv's torch version."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.structures import InstanceData

from benchmarks import memory
from benchmarks.backbone import Setup, as_row
from benchmarks.timing import Run, in_turn
from swin_det.config.apply import apply
from swin_det.config.loading import load_config
from swin_det.config.model import build_model
from swin_det.plugin.detectors import plain_name
from swin_det.run_spec import RunSpec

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
_OBJECTS = 7  # about COCO's mean for an image
_SHARED = {"drop_path_rate", "out_indices", "frozen_stages"}  # of the backbone's arguments
_MMCVS_ATTENTION = "multi_scale_deformable_attn_pytorch"


def whole_detector(setup: Setup, config: str, train: bool, amp: bool = False) -> dict[str, str]:
    return as_row(in_turn(contenders(setup, config, train, amp), setup.rounds))


def contenders(setup: Setup, config: str, train: bool, amp: bool = False) -> dict[str, Run]:
    cfg = load_config(config)
    if "rcnn" in cfg.model.test_cfg:  # untrained heads find nothing over the usual threshold
        cfg.model.test_cfg.rcnn.score_thr = 0.0
    cfg.model.data_preprocessor.pop("batch_augments", None)  # they would change the size
    cfg.optim_wrapper.optimizer.lr = 1e-7  # so that the two keep doing the same work
    if amp:
        cfg.optim_wrapper.type = "mmdet.MixedPrecisionOptimWrapper"
    backbone = {key: cfg.model.backbone[key] for key in _SHARED & cfg.model.backbone.keys()}
    stock = dict(type=plain_name(cfg.model.type), backbone=dict(backbone, type="SwinTransformer"))
    theirs = build_model({**cfg.model, **stock})
    theirs.init_weights()
    cfg.model.backbone = dict(backbone, type="SwinBackbone", attention=setup.attention)
    ours = build_model(cfg.model)
    ours.load_state_dict(theirs.state_dict())
    attention = getattr(multi_scale_deform_attn, _MMCVS_ATTENTION)

    def run(model: Any, optimizer: Any, attend: Any, number: int) -> None:
        torch.manual_seed(number)
        batch = _batch(setup)
        with (
            torch.set_grad_enabled(train),
            patch.object(multi_scale_deform_attn, _MMCVS_ATTENTION, attend),
        ):
            model.train_step(batch, optimizer) if train else model.test_step(batch)

    runs: dict[str, Run] = {}
    for name, model in dict(ours=ours, mmdet=theirs).items():
        model = revert_sync_batchnorm(model).to(setup.device)
        model.train(train)
        wrapper = apply(cfg, RunSpec(fuses_optimizer=setup.device == "cpu")).optim_wrapper
        if name == "mmdet":
            wrapper.optimizer.pop("fused", None)
        attend = attention if name == "ours" else attention.__wrapped__
        runs[name] = partial(run, model, build_optim_wrapper(model, wrapper), attend)
    return runs


def training_peak(setup: Setup, config: str) -> dict[str, str]:
    """A new process for each, since an allocator keeps what an earlier model took."""
    peaks = {}
    for name in ("ours", "mmdet"):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            peaks[name] = process.submit(_peak, setup, config, name).result()
    return memory.as_row(peaks)


def _peak(setup: Setup, config: str, name: str) -> int:
    """Bytes beyond the weights, in two steps: the second has the optimizer's state too."""
    runs = contenders(setup, config, train=True)
    return memory.growth(lambda: [runs[name](number) for number in (0, 1)], setup.device)


def _batch(setup: Setup) -> dict[str, Any]:
    height, width = size = setup.size
    corners = torch.rand(_OBJECTS, 2) * 0.6
    boxes = torch.cat([corners, corners + 0.05 + torch.rand(_OBJECTS, 2) * 0.35], dim=1)
    boxes *= torch.tensor([width, height] * 2)
    masks = BitmapMasks(np.ones((_OBJECTS, *size), np.uint8), *size)
    sample = DetDataSample(metainfo=dict(img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0)))
    sample.gt_instances = InstanceData(bboxes=boxes, labels=torch.arange(_OBJECTS), masks=masks)
    return dict(
        inputs=list(torch.randint(256, (setup.batch, 3, *size), dtype=torch.uint8)),
        data_samples=[sample.clone() for _ in range(setup.batch)],
    )
