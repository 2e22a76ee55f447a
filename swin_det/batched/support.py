"""Which models the batched step computes exactly. It knows each part by its exact class."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from mmengine.dist import get_world_size
from mmengine.model import ModuleList
from mmengine.model.utils import _BatchNormXd
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from swin_det.batched.detector import proposal_cfg
from swin_det.batched.predicting import TestSettings
from swin_det.batched.sampling import most_positives
from swin_det.batched.stages import Stage, stages_of, trains_batch_norm
from swin_det.models.bypass import has_global_hooks, is_unwatched, is_wrapped
from swin_det.models.trunk import SwinTrunk, is_fused
from swin_det.ops import kernels
from swin_det.ops.assigning import unsupported_setting
from swin_det.plugin import detectors
from swin_det.plugin.box_head import ContextRoIHead, EdgeBBoxHead
from swin_det.plugin.fast_layers import AcceleratedConv2d
from swin_det.plugin.mask_head import FewClassMaskHead

from mmcv import cnn, ops
from mmdet import models
from mmdet.models import task_modules

_DETECTORS = (
    *(models.FasterRCNN, models.MaskRCNN, models.CascadeRCNN),
    detectors.AcceleratedFasterRCNN,
    detectors.AcceleratedMaskRCNN,
    detectors.AcceleratedCascadeRCNN,
)
_ROI_HEADS = (models.StandardRoIHead, models.CascadeRoIHead, ContextRoIHead)
_MASK_HEADS = (models.FCNMaskHead, FewClassMaskHead)
_BOX_LOSSES = (models.L1Loss, models.SmoothL1Loss, models.GIoULoss)
_LAYERS = (
    *(nn.ModuleList, ModuleList, nn.Sequential, cnn.ConvModule, ops.RoIAlign),
    *(nn.Conv2d, cnn.Conv2d, AcceleratedConv2d, nn.ConvTranspose2d, cnn.ConvTranspose2d),
    *(nn.Linear, cnn.Linear),
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Upsample, nn.AvgPool2d),
    *(nn.GroupNorm, nn.BatchNorm2d, nn.SyncBatchNorm, _BatchNormXd),
)
_KNOWN = (
    *(models.DetDataPreprocessor, models.FPN, models.RPNHead, models.SingleRoIExtractor),
    *(*_ROI_HEADS, *detectors.BOX_HEADS, *_MASK_HEADS),
    *(models.CrossEntropyLoss, *_LAYERS),
)


def obstacle(model: Any) -> str | None:
    """Return the first part or setting of a model that the batched step does not implement."""
    return next(chain(_of_layers(model), _of_training(model)), None)


def prediction_obstacle(model: Any) -> str | None:
    """Return the first part of a model that batched prediction does not implement."""
    return next(_of_layers(model), None)


def settings_obstacle(settings: TestSettings, with_masks: bool) -> str | None:
    """Return the first setting that batched prediction does not implement."""
    rcnn = settings.rcnn
    of_detections = _unless(
        "test_cfg.rcnn",
        nms=_is_plain_nms(rcnn),
        max_per_img=rcnn["max_per_img"] > 0,
        score_thr=rcnn["score_thr"] >= 0,
        mask_thr_binary=not with_masks or rcnn["mask_thr_binary"] > 0,
    )
    return next(chain(_of_proposals("test_cfg.rpn", settings.rpn), of_detections), None)


def graph_obstacle(model: Any, device: torch.device) -> str | None:
    """Return why a model's batched heads cannot be captured, or would then go wrong."""
    backbone, maps = model.backbone, torch.empty(0, 0, 0, 0, device=device)
    is_synchronised = get_world_size() > 1 and any(
        isinstance(module, nn.SyncBatchNorm) and module.training for module in model.modules()
    )
    has_own_code = not is_unwatched(backbone) or any(map(is_wrapped, backbone.modules()))
    saves_generator = model.training and any(
        stage.with_cp and not all(is_fused(block, maps) for block in stage.blocks)
        for stage in backbone.stages
    )
    causes = {
        f"the lack of kernels ({kernels.unavailable_reason(device)})": not kernels.run_on(device),
        "SyncBN across processes": is_synchronised,
        "a hook or a layer of your own in the backbone": has_own_code,
        "with_cp on blocks that are not fused": saves_generator,
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def describe_obstacle(cause: str) -> str:
    return f"Execution: mmdet's heads, as the batched step does not implement {cause}."


def describe_graph_obstacle(cause: str | None) -> str:
    return f"Execution: the batched step, with no CUDA graphs because of {cause}."


def _of_layers(model: Any) -> Iterator[str]:
    """Each check, here and below, may rely on those before it having passed."""
    yield from _of_type("model", model, *_DETECTORS)
    if not isinstance(model.backbone, SwinTrunk):
        yield f"backbone ({type(model.backbone).__name__})"
    wanted = dict(
        data_preprocessor=[models.DetDataPreprocessor],
        neck=[models.FPN],
        rpn_head=[models.RPNHead],
        roi_head=_ROI_HEADS,
    )
    for name, kinds in wanted.items():
        yield from _of_type(name, getattr(model, name, None), *kinds)
    if has_global_hooks():
        yield "a hook on all modules"
    for name, module in model.named_modules():
        is_loss = name.endswith(("loss_bbox", "loss_mask"))  # training checks these
        if name.partition(".")[0] == "backbone":
            continue
        if name and not is_loss:
            yield from _of_type(name, module, *_KNOWN)
        if is_wrapped(module) or any(hasattr(type(module), key) for key in _own_callables(module)):
            yield f"a hook or a replaced method on {name or 'the model'}"
    for name, weight in model.named_parameters():
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            yield f"a hook on {name}"
        if weight.dtype != torch.float32:
            yield f"{name} in {weight.dtype}"

    rpn = model.rpn_head
    yield from _of_type("anchor_generator", rpn.prior_generator, task_modules.AnchorGenerator)
    yield from _unless("anchor_generator", use_box_type=not rpn.prior_generator.use_box_type)
    yield from _unless("rpn_head.loss_cls", use_sigmoid=rpn.use_sigmoid_cls)
    yield from _of_coder("rpn_head", rpn.bbox_coder)
    yield from _unless("roi_head", shared_head=not model.roi_head.with_shared_head)
    for stage in stages_of(model.roi_head):
        head, masks = stage.bbox_head, stage.mask_head
        yield from _of_type("bbox_head", head, *detectors.BOX_HEADS)
        yield from _unless("bbox_head", with_cls=head.with_cls, with_reg=head.with_reg)
        yield from _of_coder("bbox_head", head.bbox_coder)
        yield from _of_extractor("bbox_roi_extractor", stage.bbox_roi_extractor)
        if masks is not None:
            yield from _of_type("mask_head", masks, *_MASK_HEADS)
            yield from _of_extractor("mask_roi_extractor", stage.mask_roi_extractor)
            is_plain = masks.conv_logits.bias is not None and masks.conv_logits.groups == 1
            yield from _unless("mask_head", predictor_cfg=is_plain)


def _of_training(model: Any) -> Iterator[str]:
    preprocessor, rpn = model.data_preprocessor, model.rpn_head
    yield from _unless(
        "data_preprocessor",
        batch_augments=not preprocessor.batch_augments,
        mask_pad_value=preprocessor.mask_pad_value == 0,
    )
    yield from _of_sampling("train_cfg.rpn", rpn.assigner, rpn.sampler)
    yield from _unless(
        "train_cfg.rpn.sampler", add_gt_as_proposals=not rpn.sampler.add_gt_as_proposals
    )
    yield from _of_losses("rpn_head", rpn)
    yield from _unless("rpn_head.loss_cls", class_weight=rpn.loss_cls.class_weight is None)
    yield from _of_proposals("train_cfg.rpn_proposal", proposal_cfg(model))
    for stage in stages_of(model.roi_head):
        yield from _of_stage(stage)


def _own_callables(module: nn.Module) -> list[str]:
    return [key for key, value in vars(module).items() if callable(value)]


def _of_type(name: str, part: object, *kinds: type) -> Iterator[str]:
    if detectors.plain_class(part) not in kinds:
        yield f"{name} ({type(part).__name__})"


def _unless(name: str, **settings: object) -> Iterator[str]:
    """Yield each of a part's settings whose condition does not hold."""
    yield from (f"{name}.{setting}" for setting, holds in settings.items() if not holds)


def _of_proposals(name: str, cfg: Any) -> Iterator[str]:
    yield from _unless(
        name,
        nms_pre=cfg.get("nms_pre", -1) > 0,
        max_per_img=(cfg.get("max_per_img") or 0) > 0,
        nms=_is_plain_nms(cfg),
    )


def _is_plain_nms(cfg: Any) -> bool:
    nms = {"type": "nms", **(cfg.get("nms") or {})}
    return nms["type"] == "nms" and nms.keys() - {"split_thr"} == {"type", "iou_threshold"}


def _of_stage(stage: Stage) -> Iterator[str]:
    head = stage.bbox_head
    yield from _of_sampling("train_cfg.rcnn", stage.bbox_assigner, stage.bbox_sampler)
    yield from _of_losses("bbox_head", head)
    yield from _unless("bbox_head.loss_cls", use_sigmoid=not head.loss_cls.use_sigmoid)
    if trains_batch_norm(head):
        branches = [*head.cls_convs, *head.cls_fcs, *head.reg_convs, *head.reg_fcs]
        is_stack = head.shared_fcs and not (branches or head.with_avg_pool)
        is_stack = is_stack and not isinstance(head, EdgeBBoxHead)
        yield from _unless("bbox_head", norm_cfg=is_stack and _has_plain_norms(head))
    if stage.mask_head is None:
        return
    head, loss = stage.mask_head, stage.mask_head.loss_mask
    yield from _of_cross_entropy("mask_head.loss_mask", loss)
    yield from _unless(
        "mask_head.loss_mask", use_mask=loss.use_mask, class_weight=loss.class_weight is None
    )
    yield from _unless("mask_head", norm_cfg=_has_plain_norms(head))
    yield from _unless(
        "train_cfg.rcnn", mask_size=isinstance(stage.train_cfg.get("mask_size"), int)
    )


def _has_plain_norms(head: nn.Module) -> bool:
    norms = (module for module in head.modules() if isinstance(module, _BatchNorm))
    return all(n.affine and n.track_running_stats and n.momentum is not None for n in norms)


def _of_sampling(name: str, assigner: Any, sampler: Any) -> Iterator[str]:
    yield from _of_type(f"{name}.assigner", assigner, task_modules.MaxIoUAssigner)
    if setting := unsupported_setting(assigner):
        yield f"{name}.assigner.{setting}"
    yield from _of_type(f"{name}.sampler", sampler, task_modules.RandomSampler)
    yield from _unless(f"{name}.sampler", pos_fraction=0 < most_positives(sampler) <= sampler.num)


def _of_coder(name: str, coder: Any) -> Iterator[str]:
    yield from _of_type(f"{name}.bbox_coder", coder, task_modules.DeltaXYWHBBoxCoder)
    yield from _unless(
        f"{name}.bbox_coder", clip_border=coder.clip_border, add_ctr_clamp=not coder.add_ctr_clamp
    )


def _of_losses(name: str, head: Any) -> Iterator[str]:
    yield from _of_cross_entropy(f"{name}.loss_cls", head.loss_cls)
    yield from _of_type(f"{name}.loss_bbox", head.loss_bbox, *_BOX_LOSSES)
    yield from _unless(f"{name}.loss_bbox", reduction=head.loss_bbox.reduction == "mean")


def _of_cross_entropy(name: str, loss: Any) -> Iterator[str]:
    yield from _of_type(name, loss, models.CrossEntropyLoss)
    yield from _unless(
        name, reduction=loss.reduction == "mean", ignore_index=loss.ignore_index is None
    )


def _of_extractor(name: str, extractor: Any) -> Iterator[str]:
    yield from _of_type(name, extractor, models.SingleRoIExtractor)
    layer = extractor.roi_layers[0]
    yield from _unless(
        f"{name}.roi_layer",
        aligned=layer.aligned,
        pool_mode=layer.pool_mode == "avg",
        output_size=layer.output_size[0] == layer.output_size[1],
    )
