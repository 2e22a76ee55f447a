"""The batched step's losses, gradients, samples and statistics against mmdet's own heads."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given, settings

from swin_det.batched.sampling import draw
from swin_det.batched.support import obstacle
from tests.batched.cases import CONFIGS, IMAGES, both_results, random_batch, twins
from tests.helpers import assert_all_close

pytestmark = pytest.mark.usefixtures("full_precision")
MIXED = [(97, 120, 3), (64, 50, 0), (70, 128, 140)]


def assert_equals_mmdet(ours, theirs, batch):
    assert obstacle(ours) is None
    (values, gradients), (wanted, wanted_gradients) = both_results(ours, theirs, batch)
    assert list(values) == list(wanted)
    torch.testing.assert_close(values, wanted, rtol=1e-5, atol=1e-6)
    # By layer, as a bias before a norm has no gradient but rounding.
    assert_all_close(by_layer(gradients), by_layer(wanted_gradients))
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))


def by_layer(gradients):
    layers = {}
    for name, gradient in gradients.items():
        layers.setdefault(name.rpartition(".")[0], []).append(gradient.flatten())
    return {name: torch.cat(parts) for name, parts in layers.items()}


@pytest.mark.parametrize(
    ("name", "boxes_only"),
    [*((name, False) for name in CONFIGS), ("cascade", True), ("lite", True)],
)
@settings(max_examples=5)
@given(images=IMAGES)
@example(images=MIXED)
@example(images=[(64, 64, 0), (50, 90, 0)])
def test_each_recipe_equals_mmdet(name, boxes_only, images):
    assert_equals_mmdet(*twins(name, boxes_only=boxes_only), random_batch(images))


RPN, ROI = "model.rpn_head", "model.roi_head"
RPN_CFG, ROI_CFG = "model.train_cfg.rpn", "model.train_cfg.rcnn"
SETTINGS = {
    "sampling": {
        f"{RPN_CFG}.assigner": dict(neg_iou_thr=(0.05, 0.4), min_pos_iou=0.1),
        f"{RPN_CFG}.sampler.neg_pos_ub": 1.5,
        f"{RPN_CFG}.pos_weight": 2.5,
        f"{RPN_CFG}.allowed_border": 6,
        f"{ROI_CFG}.assigner": dict(match_low_quality=False, pos_iou_thr=0.3, neg_iou_thr=0.2),
        f"{ROI_CFG}.sampler": dict(add_gt_as_proposals=False, neg_pos_ub=2, pos_fraction=0.6),
        f"{ROI_CFG}.pos_weight": 0.5,
        "model.train_cfg.rpn_proposal": dict(min_bbox_size=9, nms=dict(iou_threshold=0.4)),
    },
    "more room than boxes": {
        f"{RPN_CFG}.sampler.num": 10**5,
        f"{ROI_CFG}.sampler.num": 400,
        "model.train_cfg.rpn_proposal": dict(nms_pre=40, max_per_img=10**4),
    },
    "losses": {
        f"{RPN}.reg_decoded_bbox": True,
        f"{RPN}.loss_bbox": dict(type="GIoULoss", loss_weight=2.0),
        f"{RPN}.loss_cls.loss_weight": 0.3,
        f"{ROI}.bbox_head.loss_cls": dict(class_weight=[1, 2, 0.5, 0.1], loss_weight=3.0),
        f"{ROI}.bbox_head.loss_bbox": dict(type="SmoothL1Loss", beta=0.4),
        f"{ROI}.bbox_head.bbox_coder.target_means": [0.1, -0.1, 0.2, 0.0],
        f"{ROI}.bbox_head.reg_class_agnostic": True,
        f"{ROI}.mask_head": dict(class_agnostic=True, loss_mask=dict(loss_weight=2.0)),
        f"{ROI_CFG}.soft_mask_target": True,
    },
    "layers": {
        f"{RPN}.num_convs": 2,
        "model.neck": dict(add_extra_convs="on_output", norm_cfg=dict(type="BN")),
        f"{ROI}.bbox_roi_extractor": dict(finest_scale=12, roi_layer=dict(sampling_ratio=2)),
        f"{ROI}.mask_roi_extractor": None,
        f"{ROI}.mask_head.upsample_cfg": dict(type="bilinear", scale_factor=2),
        f"{ROI}.mask_head.norm_cfg": dict(type="BN"),
        f"{ROI_CFG}.mask_size": 14,
    },
    "preprocessing": {
        "model.data_preprocessor": dict(
            pad_size_divisor=1, pad_mask=False, pad_value=2, bgr_to_rgb=False
        ),
        f"{ROI}.mask_roi_extractor": dict(featmap_strides=[4], finest_scale=5),
    },
}


@pytest.mark.parametrize("changes", SETTINGS.values(), ids=SETTINGS)
def test_other_settings_equal_mmdet(changes):
    assert_equals_mmdet(*twins("mask", changes=changes), random_batch(MIXED))


def test_objects_with_no_mask_stay_out_of_the_mask_loss():
    changes = {f"{ROI}.mask_head.type": "FewClassMaskHead"}
    assert_equals_mmdet(*twins("mask", changes=changes), random_batch(MIXED, lacks_masks=True))


def test_a_mask_head_with_no_objects_keeps_its_statistics():
    ours, theirs = twins("mask", changes={f"{ROI}.mask_head.norm_cfg": dict(type="BN")})
    assert_equals_mmdet(ours, theirs, random_batch([(64, 64, 0)]))
    assert not ours.roi_head.mask_head.convs[0].norm.running_mean.any()


def test_each_candidate_is_as_likely_to_be_drawn():
    kinds = torch.tensor([1, 0, 2, 1, 1, 0, 0, 1, 0, 0]).expand(6000, -1)  # 2 is neither
    sampler = SimpleNamespace(num=4, pos_fraction=0.25, neg_pos_ub=-1)
    places, is_positive, is_real = draw(kinds == 1, kinds == 0, sampler)
    assert is_real.all() and is_positive.tolist() == [[True, False, False, False]] * 6000
    counts = Counter(places.flatten().tolist())
    chances = [{1: 1 / 4, 0: 3 / 5, 2: 0}[kind] for kind in kinds[0].tolist()]
    assert [counts[place] / 6000 for place in range(10)] == pytest.approx(chances, abs=0.025)
