"""The accelerated detectors against mmdet's own classes with the same weights."""

import pickle
from copy import deepcopy
from unittest.mock import patch

import pytest
import torch
from mmengine.model import revert_sync_batchnorm

from benchmarks.memory import saved_bytes
from swin_det import Detector
from swin_det.config.loading import load_config
from swin_det.config_dicts import nested_dicts
from swin_det.ops import winograd
from swin_det.plugin import detectors as detector_parts
from swin_det.plugin import fast_heads
from swin_det.plugin.detectors import plain_name
from swin_det.plugin.matching import match
from tests.batched.cases import random_batch
from tests.detectors import build_detector, labelled_batch, narrow_heads
from tests.helpers import GRADIENT_TOLERANCE, NARROW, assert_all_close, assert_close, weighted_sum
from tests.runs import RELEASED

from mmcv.ops import multi_scale_deform_attn
from mmdet.models.task_modules import HungarianAssigner
from mmdet.registry import MODELS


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
def test_same_losses_and_gradients(objects, detectors):
    # ReLU's gradient jumps where rounding tips its input across 0, which varies by processor.
    for module in (each for model in detectors for each in model.modules()):
        if isinstance(module, torch.nn.ReLU):
            module.forward = torch.nn.functional.silu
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


def test_a_user_sees_contiguous_maps(detectors):
    ours, seen = detectors[0].eval(), []
    levels = ours.extract_feat(torch.randn(2, 3, 64, 96))
    scores, deltas = ours.rpn_head(levels)
    pooled = ours.roi_head.mask_roi_extractor
    pooled = pooled[0] if isinstance(pooled, torch.nn.ModuleList) else pooled
    pooled = pooled(levels[:4], torch.tensor([[0.0, 1, 1, 30, 30]]).repeat(200, 1))
    maps = (*ours.backbone(torch.randn(2, 3, 64, 96)), *levels, *scores, *deltas, pooled)
    assert all(each.is_contiguous() for each in maps)
    scores[0].sigmoid_()

    with patch.object(winograd, "conv2d", wraps=winograd.conv2d) as convolve, torch.no_grad():
        ours.test_step(labelled_batch())
        assert not convolve.call_args_list[0].args[0].is_contiguous()  # with nobody watching
        ours.neck.register_forward_hook(lambda _, inputs, outputs: seen.extend(outputs[:4]))
        ours.test_step(labelled_batch())
    assert seen and all(each.is_contiguous() for each in seen)


def test_an_unbatched_input(detectors):
    maps = torch.randn(16, 12, 16)
    assert_close(*(model.neck.fpn_convs[0].conv(input=maps) for model in detectors))
    assert_all_close(*(model.rpn_head.forward_single(maps) for model in detectors))


def test_a_backward_pass_inside_autocast_after_an_fp32_forward(detectors):
    ours, images, gradients = detectors[0].eval(), torch.randn(1, 3, 64, 96), []
    for is_inside in (False, True):
        loss = weighted_sum(ours.rpn_head(ours.extract_feat(images))[0])
        with torch.autocast("cpu", torch.bfloat16, enabled=is_inside):
            weights = [
                ours.neck.fpn_convs[0].conv.weight,
                ours.backbone.stages[0].blocks[0].mlp.fc1.weight,
            ]
            gradients.append(torch.autograd.grad(loss, weights))
    assert_all_close(*gradients)


def test_dynamic_quantisation_converts_the_heads(detectors):
    converted = []
    for model in detectors:
        model = torch.ao.quantization.quantize_dynamic(model.eval(), {torch.nn.Linear})
        layers = model.roi_head.named_modules()
        converted.append(
            [name for name, m in layers if type(m) is torch.ao.nn.quantized.dynamic.Linear]
        )
        with torch.no_grad():
            assert len(model.test_step(labelled_batch())[0].pred_instances) == 10
    assert converted[0] == converted[1] != []


def test_cascades_box_head_equals_mmdets_and_holds_half(monkeypatch):
    monkeypatch.setattr(winograd, "MIN_CHANNELS", 0)
    cfg = load_config("cascade_mask_rcnn_swin_t").model.roi_head.bbox_head[0]
    cfg.update(in_channels=8, conv_out_channels=8, fc_out_channels=16, _scope_="mmdet")
    theirs = revert_sync_batchnorm(MODELS.build(cfg))
    for module in theirs.shared_convs:
        torch.nn.init.uniform_(module.norm.bias, -0.5, 0.5)
    detector_parts._accelerate(ours := deepcopy(theirs))
    maps, results = torch.randn(45, 8, 7, 7, requires_grad=True), []
    for head in (ours, theirs):
        outputs = head(maps)
        gradients = torch.autograd.grad(weighted_sum(outputs), [maps, *head.parameters()])
        results.append([*outputs, *gradients, *(each.float() for each in head.buffers())])
    assert_all_close(*results, GRADIENT_TOLERANCE)
    assert saved_bytes(ours, maps) < 0.6 * saved_bytes(theirs, maps)


@pytest.fixture(params=["dino_swin_t", "mask2former_swin_t"])
def transformers(request, monkeypatch):
    monkeypatch.setattr("swin_det.plugin.fast_transformers._HIDDEN_VALUES", 32 * 20)
    monkeypatch.setattr("swin_det.plugin.fast_layers._MIN_MULTIPLY_ADDS", 0)
    cfg = load_config(request.param).model
    cfg.backbone.update(NARROW, init_cfg=None, drop_path_rate=0, with_cp=True)
    cfg.data_preprocessor.pop("batch_augments", None)
    for node in nested_dicts(cfg):
        small = dict(num_layers=2, feedforward_channels=32, num_queries=20, max_per_img=10)
        small |= dict(max_per_image=30, num_points=64 if "oversample_ratio" in node else 4)
        node.update({key: small[key] for key in small.keys() & node.keys()})
    if "neck" in cfg:
        cfg.neck.in_channels = [16, 32, 64]
    else:
        cfg.panoptic_head.in_channels = [8, 16, 32, 64]
    ours, theirs = build_detector(cfg), build_detector({**cfg, "type": plain_name(cfg.type)})
    theirs.init_weights()
    for weight in theirs.parameters():  # so that scores are far from ties, and points from centres
        weight.data += 0.02 * torch.randn_like(weight)
    ours.load_state_dict(theirs.state_dict())
    assert any(type(module).__name__ == "AcceleratedFFN" for module in ours.modules())
    return ours, theirs


@pytest.fixture
def in_turn(transformers, monkeypatch):
    """Yields our model, then mmdet's on mmcv's attention, with gradients that rounding cannot tip.

    The slope of a ReLU jumps at 0, and that of a bilinear sample at a pixel's centre. So ReLU is
    smoothed, and mmdet's model samples exactly where ours did, after a check that its places agree.
    """
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda _, x: torch.nn.functional.silu(x))
    name, our_places = "multi_scale_deformable_attn_pytorch", []
    ours = getattr(multi_scale_deform_attn, name)

    def record(value, sizes, places, weights):
        if places.requires_grad:
            our_places.append(places.detach())
        return ours(value, sizes, places, weights)

    def replay(value, sizes, places, weights):
        if places.requires_grad:
            assert_close(our_places[0], places, name="places")
            places = our_places.pop(0) + (places - places.detach())
        return ours.__wrapped__(value, sizes, places, weights)

    def models():
        for model, attend in zip(transformers, (record, replay), strict=True):
            monkeypatch.setattr(multi_scale_deform_attn, name, attend)
            yield model
        assert not our_places

    return models()


@pytest.mark.slow
def test_the_transformers_detections_losses_and_gradients(in_turn):
    found, losses, gradients = [], [], []
    for model in in_turn:
        torch.manual_seed(0)
        with torch.no_grad():
            objects = model.eval().test_step(labelled_batch())[0].pred_instances
        # mmdet leaves Mask2Former's objects in no set order.
        found.append(objects[objects.scores.argsort(descending=True, stable=True)])
        model.train()
        total, parts = model.parse_losses(
            model(**model.data_preprocessor(labelled_batch(), True), mode="loss")
        )
        total.backward()
        losses.append(parts)
        gradients.append({n: w.grad for n, w in model.named_parameters() if w.grad is not None})
    assert found[0].labels.tolist() == found[1].labels.tolist() != []
    assert_all_close(*([each.bboxes, each.scores] for each in found))
    if "masks" in found[1]:
        assert found[1].masks.any() and (found[0].masks != found[1].masks).float().mean() < 1e-4
    assert_all_close(*losses)
    assert_all_close(*gradients, GRADIENT_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "images",
    [[(97, 120, 3), (70, 64, 0), (80, 128, 25)], [(96, 96, 0), (70, 90, 0)]],
    ids=["unequal, and more objects than queries", "empty"],
)
def test_the_transformers_batched_losses_on_awkward_batches(images, in_turn, monkeypatch):
    batch, losses, gradients, assigned = random_batch(images), [], [], []
    assign = HungarianAssigner.assign
    monkeypatch.setattr(
        HungarianAssigner, "assign", lambda *a, **k: assigned.append(1) or assign(*a, **k)
    )
    for model in in_turn:
        assert not assigned  # ours, which comes first, matches all layers at once
        torch.manual_seed(0)
        data = model.train().data_preprocessor(deepcopy(batch), True)
        total, parts = model.parse_losses(model(**data, mode="loss"))
        losses.append(parts)
        weights = list(model.parameters())
        gradients.append(torch.autograd.grad(total, weights, materialize_grads=True))
    assert assigned and list(losses[0]) == list(losses[1])
    torch.testing.assert_close(*losses, rtol=1e-5, atol=1e-6)
    assert_all_close(*gradients, GRADIENT_TOLERANCE)


@pytest.mark.slow
def test_under_autocast_all_layers_are_matched_at_once_in_fp32(transformers, monkeypatch):
    model, seen = transformers[0].train(), []

    def watch(costs):
        seen.append({each.dtype for each in costs})
        return match(costs)

    for module in ("fast_dino", "fast_mask2former"):
        monkeypatch.setattr(f"swin_det.plugin.{module}.match", watch)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        losses = model(**model.data_preprocessor(labelled_batch(), True), mode="loss")
    assert seen == [{torch.float32}] and model.parse_losses(losses)[0].isfinite()
