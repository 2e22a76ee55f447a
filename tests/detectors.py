"""Detectors and batches for tests."""

import numpy as np
import torch
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

from swin_det.config.image_size import set_image_size
from swin_det.config.loading import load_config
from swin_det.config_dicts import nested_dicts
from swin_det.planning.building import build_model

from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks


def build_detector(model_cfg):
    init_default_scope("mmdet")
    return revert_sync_batchnorm(build_model(model_cfg))


def labelled_batch(sizes=((120, 150), (97, 131))):
    """Noise images with two labelled rectangles each, as a data loader would give them."""
    generator = torch.Generator().manual_seed(0)
    inputs, samples = [], []
    for number, (height, width) in enumerate(sizes):
        boxes = [[10, 12, 60, 70], [50, 30, width - 5, height - 9]]
        masks = np.zeros((2, height, width), np.uint8)
        for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
            mask[top:bottom, left:right] = 1
        size = (height, width)
        sample = DetDataSample(
            metainfo=dict(img_id=number, img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0))
        )
        sample.gt_instances = InstanceData(
            bboxes=torch.tensor(boxes, dtype=torch.float),
            labels=torch.tensor([0, 2]),
            masks=BitmapMasks(masks, height, width),
        )
        inputs.append(torch.randint(256, (3, *size), dtype=torch.uint8, generator=generator))
        samples.append(sample)
    return dict(inputs=inputs, data_samples=samples)


def tiny_config(name="demo", width=4):
    """A Mask R-CNN or Cascade of a few thousand weights, with every kind of randomness left in."""
    cfg = load_config(name)
    cfg.model.backbone.update(embed_dims=width, depths=(2, 1, 1, 1), num_heads=(1, 1, 1, 1))
    cfg.model.backbone.update(window_size=4, mlp_ratio=1, drop_path_rate=0.2, init_cfg=None)
    stages = cfg.model.backbone.get("out_indices") or range(len(cfg.model.neck.in_channels))
    for node in nested_dicts(cfg.model):
        for key in node.keys() & {
            "in_channels",
            "out_channels",
            "feat_channels",
            "conv_out_channels",
            "fc_out_channels",
        }:
            node[key] = width
        node.update(dict.fromkeys(node.keys() & {"nms_pre", "max_per_img", "num"}, 12))
        node.update(dict.fromkeys(node.keys() & {"num_groups"}, 2))
    cfg.model.neck.in_channels = [width * 2**stage for stage in stages]
    set_image_size(cfg, (64, 64))
    for phase in ("train", "val", "test"):
        cfg[f"{phase}_dataloader"].update(num_workers=0, persistent_workers=False)
    cfg.train_dataloader.batch_size = 2
    cfg.train_cfg.val_interval = 1
    return cfg


def narrow_heads(model, width=64):
    """Narrow the neck and heads of a detector on an FPN. Group norm needs 64 channels."""
    widths = {"in_channels", "out_channels", "feat_channels", "point_feat_channels"}
    widths |= {"conv_out_channels", "fc_out_channels", "proposal_feature_channel"}
    for node in nested_dicts(model):
        for key in node.keys() & {*widths, "feedforward_channels"}:
            if isinstance(node[key], int):
                node[key] = width
        if node.get("type") in ("Shared4Conv1FCBBoxHead", "Shared2FCBBoxHead"):
            node.update(conv_out_channels=width, fc_out_channels=width)


def with_channels(cfg, channels, color_type):
    cfg.model.backbone.in_channels = channels
    cfg.model.data_preprocessor.update(bgr_to_rgb=False, mean=[114.0], std=[58.0])
    for phase in ("train", "val", "test"):
        cfg[f"{phase}_dataloader"].dataset.pipeline[0].color_type = color_type
