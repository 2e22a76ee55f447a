"""The published Mask R-CNN on our backbone and on mmdet's."""

import pytest
import torch
from mmengine.optim import OptimWrapper

from swin_det.config.loading import load_config
from tests.detectors import build_detector, labelled_batch, narrow_heads
from tests.helpers import assert_close, randomized


@pytest.fixture
def detectors():
    cfg = load_config("mask_rcnn_swin_t").model
    narrow_heads(cfg)
    cfg.train_cfg.rcnn.sampler.num = 32
    cfg.test_cfg.rpn.max_per_img = 50
    # With no threshold, masks come back as probabilities from 0 to 255.
    cfg.test_cfg.rcnn.update(score_thr=0.0, max_per_img=10, mask_thr_binary=-1)
    cfg.backbone = dict(type="SwinTransformer", drop_path_rate=0.0)
    theirs = build_detector({**cfg, "type": "MaskRCNN"})
    theirs.init_weights()
    randomized(theirs.backbone)
    cfg.backbone.type = "SwinBackbone"
    ours = build_detector(cfg)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@torch.no_grad()
def test_same_detections(detectors):
    results = [detector.eval().test_step(labelled_batch()) for detector in detectors]
    for ours, theirs in zip(*results, strict=True):
        found, expected = ours.pred_instances, theirs.pred_instances
        assert len(expected) == 10
        assert found.labels.tolist() == expected.labels.tolist()
        assert_close(found.bboxes, expected.bboxes)
        assert_close(found.scores, expected.scores)
        assert expected.masks.max() > 100
        assert (found.masks.int() - expected.masks.int()).abs().max() <= 1


@pytest.mark.slow
def test_same_first_losses(detectors):
    losses = []
    for detector in detectors:
        optimizer = OptimWrapper(torch.optim.SGD(detector.parameters(), lr=1e-4))
        torch.manual_seed(0)
        losses.append([detector.train_step(labelled_batch(), optimizer) for _ in range(2)])
    for ours, theirs in zip(*losses, strict=True):
        assert len(theirs) == 7
        for name, expected in theirs.items():
            assert_close(ours[name], expected, name=name)
