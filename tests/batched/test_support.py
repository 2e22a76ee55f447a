"""A model that the batched step would get wrong is named, and so left to mmdet's heads."""

import pytest
import torch

from swin_det.batched.support import obstacle
from swin_det.config.loading import load_config
from tests.batched.cases import small_model
from tests.detectors import build_detector

RPN, BOXES, MASKS = "model.rpn_head", "model.roi_head.bbox_head", "model.roi_head.mask_head"
RPN_CFG, ROI_CFG = "model.train_cfg.rpn", "model.train_cfg.rcnn"
POOLING = "model.roi_head.bbox_roi_extractor.roi_layer"
UNKNOWN = [
    ("model.type", "MaskScoringRCNN", "model (MaskScoringRCNN)"),
    ("model.neck.type", "PAFPN", "neck (PAFPN)"),
    ("model.roi_head.type", "PISARoIHead", "roi_head (PISARoIHead)"),
    ("model.data_preprocessor.batch_augments", [dict(type="BatchResize", scale=(9, 9))], "Resize"),
    ("model.data_preprocessor.mask_pad_value", 1, "mask_pad_value"),
    (f"{RPN}.anchor_generator.type", "LegacyAnchorGenerator", "LegacyAnchorGenerator"),
    (f"{RPN}.loss_cls", dict(type="FocalLoss", use_sigmoid=True), "FocalLoss"),
    (f"{RPN}.loss_cls.use_sigmoid", False, "rpn_head.loss_cls.use_sigmoid"),
    (f"{RPN}.loss_cls.class_weight", [2.0], "rpn_head.loss_cls.class_weight"),
    (f"{RPN}.bbox_coder.clip_border", False, "clip_border"),
    (f"{RPN_CFG}.assigner.ignore_iof_thr", 0.5, "rpn.assigner.ignore_iof_thr"),
    (f"{RPN_CFG}.assigner.gt_max_assign_all", False, "gt_max_assign_all"),
    (f"{RPN_CFG}.assigner.iou_calculator", dict(type="BboxOverlaps2D", dtype="fp16"), "iou_calc"),
    (f"{RPN_CFG}.sampler.add_gt_as_proposals", True, "add_gt_as_proposals"),
    (f"{RPN_CFG}_proposal.nms.type", "soft_nms", "rpn_proposal.nms"),
    (f"{RPN_CFG}_proposal.nms.class_agnostic", True, "rpn_proposal.nms"),
    (f"{RPN_CFG}_proposal.nms_pre", -1, "nms_pre"),
    (f"{ROI_CFG}.sampler.type", "OHEMSampler", "OHEMSampler"),
    (f"{ROI_CFG}.mask_size", (28, 14), "mask_size"),
    (f"{POOLING}.aligned", False, "aligned"),
    (POOLING, dict(_delete_=True, type="RoIPool", output_size=7), "RoIPool"),
    (f"{BOXES}.bbox_coder.add_ctr_clamp", True, "add_ctr_clamp"),
    (f"{BOXES}.loss_cls.use_sigmoid", True, "bbox_head.loss_cls.use_sigmoid"),
    (f"{BOXES}.loss_cls.ignore_index", 1, "ignore_index"),
    (f"{BOXES}.loss_bbox.type", "DIoULoss", "DIoULoss"),
    (f"{BOXES}.cls_predictor_cfg", dict(type="NormedLinear"), "NormedLinear"),
    (BOXES, dict(type="ConvFCBBoxHead", num_cls_convs=1, norm_cfg=dict(type="BN")), "norm_cfg"),
    (f"{MASKS}.norm_cfg", dict(type="BN", momentum=None), "mask_head.norm_cfg"),
    (f"{MASKS}.predictor_cfg", dict(type="Conv", bias=False), "predictor_cfg"),
    (f"{MASKS}.conv_cfg", dict(type="ConvWS"), "ConvWS2d"),
]


@pytest.mark.parametrize(("key", "value", "part"), UNKNOWN, ids=[row[2] for row in UNKNOWN])
def test_a_part_or_setting_is_named(key, value, part):
    assert part in obstacle(small_model("mask", changes={key: value}))


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (lambda model: model.neck.fpn_convs[0].register_forward_pre_hook(print), "fpn_convs.0"),
        (lambda model: model.rpn_head.rpn_cls.bias.register_hook(print), "rpn_cls.bias"),
        (lambda model: setattr(model.roi_head, "bbox_loss", print), "method on roi_head"),
        (lambda model: setattr(model, "train_step", print), "method on the model"),
        (lambda model: model.half(), "torch.float16"),
    ],
)
def test_a_change_to_a_built_model_is_named(change, part):
    change(model := small_model("mask"))
    assert part in obstacle(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cascade_mask_rcnn_swinv2_t", None),
        ("mask_rcnn_swin_s_3x", None),
        ("demo", None),
        ("htc_swin_l", "model (AcceleratedHybridTaskCascade)"),
        ("retinanet_swin_t", "model (RetinaNet)"),
    ],
)
def test_shipped_configs(name, cause):
    with torch.device("meta"):
        assert obstacle(build_detector(load_config(name).model)) == cause
