"""The accelerated detectors against mmdet's own classes with the same weights."""

import pickle

import pytest
import torch

from swin_det import Detector
from swin_det.config.loading import load_config
from swin_det.config_dicts import nested_dicts
from swin_det.ops import winograd
from swin_det.plugin import fast_heads
from swin_det.plugin.detectors import plain_name
from tests.detectors import build_detector, labelled_batch, narrow_heads
from tests.helpers import GRADIENT_TOLERANCE, NARROW, assert_all_close, assert_close
from tests.runs import RELEASED


@pytest.fixture(params=["mask_rcnn_swin_t", "cascade_mask_rcnn_swin_t", "htc_swin_l"])
def detectors(request, monkeypatch):
    """Narrow, but with every fast part at work."""
    for name in (
        "ops.winograd.MIN_CHANNELS",
        "ops.winograd._MIN_PIXELS",
        "plugin.detectors.MIN_CHANNELS",
    ):
        monkeypatch.setattr(f"swin_det.{name}", 0)
    for name in ("_MIN_RPN_VALUES", "_MAX_BOXES_IN_ONE_NMS"):
        monkeypatch.setattr(fast_heads, name, 0)
    cfg = load_config(request.param).model
    narrow_heads(cfg, 16)
    cfg.backbone = dict(type="SwinBackbone", **NARROW)
    cfg.neck.in_channels = [8, 16, 32, 64]
    for node in nested_dicts(cfg.train_cfg):
        node.update(dict.fromkeys(node.keys() & {"num"}, 24))
    cfg.test_cfg.rpn.max_per_img = 30
    cfg.test_cfg.rcnn.update(score_thr=0.0, max_per_img=10)
    ours, theirs = build_detector(cfg), build_detector({**cfg, "type": plain_name(cfg.type)})
    theirs.init_weights()
    for name, weight in theirs.named_parameters():  # so that scores and masks are far from ties
        weight.data *= 30 if name.endswith(("rpn_cls.weight", "fc_cls.weight")) else 1
    ours.load_state_dict(theirs.state_dict())
    assert type(ours.neck.fpn_convs[0].conv) is fast_heads.AcceleratedConv2d
    assert ours.backbone.keeps_channels_last and not theirs.backbone.keeps_channels_last
    return ours, theirs


@torch.no_grad()
def test_same_detections(detectors):
    for ours, theirs in zip(
        *(model.eval().test_step(labelled_batch()) for model in detectors), strict=True
    ):
        found, expected = ours.pred_instances, theirs.pred_instances
        assert found.labels.tolist() == expected.labels.tolist() and len(found) == 10
        assert_all_close([found.bboxes, found.scores], [expected.bboxes, expected.scores])
        assert expected.masks.any() and (found.masks != expected.masks).float().mean() < 1e-4


@pytest.mark.parametrize("objects", [2, 0])
def test_same_losses_and_gradients(objects, detectors, monkeypatch):
    # ReLU's gradient jumps where rounding tips its input across 0, which varies by processor.
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda _, x: torch.nn.functional.silu(x))
    losses, gradients = [], []
    for model in detectors:
        torch.manual_seed(0)
        batch = labelled_batch()
        batch["data_samples"][0].gt_instances = batch["data_samples"][0].gt_instances[:objects]
        total, parts = model.parse_losses(
            model(**model.data_preprocessor(batch, True), mode="loss")
        )
        total.backward()
        losses.append(parts)
        gradients.append({name: weight.grad for name, weight in model.named_parameters()})
    assert_all_close(*losses)
    assert_all_close(*gradients, GRADIENT_TOLERANCE)


def test_winograd_at_full_width():
    maps, weight = torch.randn(1, 256, 40, 52), torch.randn(256, 256, 3, 3)
    assert winograd.pays_off(maps, 256) and not winograd.pays_off(maps[..., :9, :9], 256)
    assert_close(winograd.conv2d(maps, weight, None), torch.conv2d(maps, weight, padding=1))


def test_a_head_that_we_do_not_know_is_left_alone():
    cfg = load_config("demo").model
    cfg.neck.type = "PAFPN"
    assert not [
        m for m in build_detector(cfg).roi_head.modules() if "Accelerated" in type(m).__name__
    ]


def test_a_released_checkpoint_gets_the_fast_parts_and_pickles():
    detector = pickle.loads(pickle.dumps(Detector.load(RELEASED / "run/best.pth")))
    assert type(detector._predictor.model.rpn_head) is fast_heads.AcceleratedRPNHead
