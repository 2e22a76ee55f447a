"""mmdet's R-CNN parts, computed faster on a CPU. Functions, weights and their names are the same.

Each class adds no state, so a built module becomes it by a change of class. On other devices, and
under a compiler, tracer or hook, each runs mmdet's own code.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from mmengine.config import ConfigDict
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.utils import _pair

from swin_det.models.bypass import may_bypass, stays_channels_last
from swin_det.ops import lean_conv
from swin_det.ops.assigning import assign, unsupported_setting
from swin_det.ops.roi_align import Sampling, roi_align
from swin_det.ops.sparse_rpn import SparseBackward
from swin_det.plugin.box_head import EdgeBBoxHead
from swin_det.plugin.fast_layers import (
    AcceleratedConv2d,
    faster_linear_layers,
    in_layout_of,
    is_plain_fp32,
)
from swin_det.plugin.mask_head import FewClassMaskHead, pasted_masks, whole_masks

from mmcv import ops
from mmcv.cnn import ConvModule
from mmdet.models import (
    ConvFCBBoxHead,
    FCNMaskHead,
    HTCMaskHead,
    RPNHead,
    Shared2FCBBoxHead,
    Shared4Conv1FCBBoxHead,
    SingleRoIExtractor,
)
from mmdet.models.task_modules import AssignResult, MaxIoUAssigner
from mmdet.structures.mask import BitmapMasks

_MIN_POOLED_VALUES = 2**18  # below this, finding the weights costs more than it saves
_MIN_RPN_VALUES = 2**17
_MIN_PAIRS = 2**22  # of an anchor and an object
_MAX_BOXES_IN_ONE_NMS = 2000
_PLAIN_NORMS = ("BatchNorm2d", "_BatchNormXd")  # mmengine turns SyncBN into the second


class AcceleratedRPNHead(RPNHead):
    def forward_single(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        ends = (self.rpn_cls, self.rpn_reg)
        layers = [(self.rpn_conv, AcceleratedConv2d), *((layer, nn.Conv2d) for layer in ends)]
        is_usual = maps.ndim == 4 and is_plain_fp32(maps) and may_bypass(maps, layers)
        if maps.numel() < _MIN_RPN_VALUES or not is_usual:
            return super().forward_single(maps)
        weight = torch.cat([end.weight for end in ends])
        bias = torch.cat([end.bias for end in ends])

        def both(maps: Tensor) -> Tensor:
            return F.conv2d(self.rpn_conv(maps).relu_(), weight, bias)

        first = (self.rpn_conv.weight, self.rpn_conv.bias)
        outputs = SparseBackward.apply(both, maps, *first, weight, bias)
        scores, deltas = outputs.split([end.out_channels for end in ends], dim=1)
        if stays_channels_last():
            return scores, deltas
        return in_layout_of(maps, scores.clone()), in_layout_of(maps, deltas.clone())

    def _bbox_post_process(self, results: Any, cfg: Any, **options: Any) -> Any:
        if is_plain_fp32(results.scores):  # level by level, which spares comparing across them
            cfg = ConfigDict({**cfg, "nms": {"split_thr": _MAX_BOXES_IN_ONE_NMS, **cfg.nms}})
        return super()._bbox_post_process(results=results, cfg=cfg, **options)


class AcceleratedMaxIoUAssigner(MaxIoUAssigner):
    """mmdet's holds every anchor's IoU with every object several times over. On any device, this
    one takes a crowded image in bounded memory."""

    def assign(
        self, pred_instances: Any, gt_instances: Any, *others: Any, **options: Any
    ) -> AssignResult:
        anchors, objects = pred_instances.priors, gt_instances.bboxes
        are_plain = all(type(b) is Tensor and b.dtype == torch.float32 for b in (anchors, objects))
        if len(anchors) * len(objects) < _MIN_PAIRS or not are_plain or unsupported_setting(self):
            return super().assign(pred_instances, gt_instances, *others, **options)
        is_box = anchors.new_ones(1, len(anchors), dtype=torch.bool)
        counts = anchors.new_full((1,), len(objects), dtype=torch.int64)
        found = assign(anchors[None], is_box, objects[None], counts, self)
        iou, chosen, is_positive, is_negative = (each[0] for each in found)
        numbers = torch.where(is_positive, chosen + 1, is_negative.long() - 1)
        labels = gt_instances.labels[chosen].where(is_positive, -1)
        return AssignResult(len(objects), numbers, iou, labels)


class AcceleratedSingleRoIExtractor(SingleRoIExtractor):
    def forward(
        self, levels: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        """Return [K, C, h, w]."""
        size, finest = self.roi_layers[0].output_size, levels[0]
        values = len(rois) * self.out_channels * size[0] * size[1]
        is_small = finest.is_contiguous() and values < _MIN_POOLED_VALUES
        layers = [(layer, ops.RoIAlign) for layer in self.roi_layers]
        is_usual = len(rois) and roi_scale_factor is None and may_bypass(finest, layers)
        if is_small or not (is_usual and is_plain_fp32(finest)):
            return super().forward(levels, rois, roi_scale_factor)
        rois = rois.float()
        level_of = self.map_roi_levels(rois, len(levels))
        pooled = finest.new_zeros(len(rois), *size, self.out_channels)
        for level, (maps, layer) in enumerate(zip(levels, self.roi_layers, strict=False)):
            if len(chosen := (level_of == level).nonzero()[:, 0]):
                sampling = Sampling(size, layer.spatial_scale, layer.sampling_ratio, layer.aligned)
                pooled.index_copy_(0, chosen, roi_align(maps, rois[chosen], sampling))
        pooled = pooled.permute(0, 3, 1, 2)
        return pooled if stays_channels_last() else pooled.contiguous()


class _FastBoxes:
    def forward(self: Any, x: Tensor) -> tuple[Tensor, Tensor]:  # mmdet's name for the argument
        with faster_linear_layers(x):
            if not self._is_a_stack_of_batch_norms(x):
                return super().forward(x)  # type: ignore[misc]
            convs, (first, *others) = self.shared_convs, self.shared_fcs
            rows = convs[0].conv(x).contiguous(memory_format=torch.channels_last)
            following = [*(module.conv for module in convs[1:]), first]
            for module, layer in zip(convs, following, strict=True):
                rows = lean_conv.norm_relu_layer(rows, module.norm, layer)
            rows = self.relu(rows)
            for layer in others:
                rows = self.relu(layer(rows))
            return self.fc_cls(rows), self.fc_reg(rows)

    def _is_a_stack_of_batch_norms(self: Any, maps: Tensor) -> bool:
        """Return whether it is training Cascade's head: convolutions, each with a batch norm and a
        ReLU, then linear layers that both outputs share."""
        convs = self.shared_convs
        branches = (self.cls_convs, self.cls_fcs, self.reg_convs, self.reg_fcs)
        is_shared = convs and self.shared_fcs and not any(branches) and not self.with_avg_pool
        if not (is_shared and self.with_cls and self.with_reg and torch.is_grad_enabled()):
            return False
        layers: list[tuple[nn.Module, Any]] = [(self.shared_fcs[0], nn.Linear)]
        for module in convs:
            if not _trains_a_plain_batch_norm(module):
                return False
            layers += [(module, ConvModule), (module.conv, AcceleratedConv2d)]
            layers += [(module.norm, type(module.norm)), (module.activate, nn.ReLU)]
        return may_bypass(maps, layers) and convs[0].conv.takes_winograd(maps)


def _trains_a_plain_batch_norm(module: Any) -> bool:
    """Return whether a `ConvModule` has one, between its convolution and its activation."""
    norm = getattr(module, "norm", None)
    if not (isinstance(norm, _BatchNorm) and type(norm).__name__ in _PLAIN_NORMS):
        return False
    is_usual = norm.training and norm.affine and norm.track_running_stats and bool(norm.momentum)
    return is_usual and module.order == ("conv", "norm", "act") and module.with_activation


class AcceleratedConvFCBBoxHead(_FastBoxes, ConvFCBBoxHead):
    pass


class AcceleratedShared2FCBBoxHead(_FastBoxes, Shared2FCBBoxHead):
    pass


class AcceleratedShared4Conv1FCBBoxHead(_FastBoxes, Shared4Conv1FCBBoxHead):
    pass


class AcceleratedEdgeBBoxHead(_FastBoxes, EdgeBBoxHead):
    pass


class _FastMasks:
    def _predict_by_feat_single(self: Any, **call: Any) -> Tensor:
        masks = pasted_masks(self, call) if is_plain_fp32(call["bboxes"]) else None
        if masks is None:
            return super()._predict_by_feat_single(**call)  # type: ignore[misc]
        return whole_masks(masks, len(call["bboxes"]), *call["img_meta"]["ori_shape"][:2])

    def get_targets(
        self, sampling_results: Any, batch_gt_instances: Any, rcnn_train_cfg: Any
    ) -> Tensor:
        """mmdet first copies an object's whole mask, as floats, for each of its RoIs."""
        pairs = list(zip(sampling_results, batch_gt_instances, strict=True))
        are_bitmaps = all(isinstance(truth.masks, BitmapMasks) for _, truth in pairs)
        if not (are_bitmaps and is_plain_fp32(sampling_results[0].pos_priors)):
            return super().get_targets(sampling_results, batch_gt_instances, rcnn_train_cfg)  # type: ignore[misc]
        size, targets = _pair(rcnn_train_cfg.mask_size), []
        for sampled, truth in pairs:
            objects, of_roi = sampled.pos_assigned_gt_inds.unique(return_inverse=True)
            masks = torch.from_numpy(truth.masks.masks[objects.numpy()]).float()[:, None]
            limits = torch.tensor([truth.masks.width, truth.masks.height] * 2)
            boxes = sampled.pos_priors.clamp(min=0).minimum(limits)
            rois = torch.cat([of_roi[:, None].float(), boxes], dim=1)
            targets.append(torchvision.ops.roi_align(masks, rois, size, aligned=True)[:, 0])
        soft = torch.cat(targets)
        return soft if rcnn_train_cfg.get("soft_mask_target") else (soft >= 0.5).float()


class AcceleratedFCNMaskHead(_FastMasks, FCNMaskHead):
    pass


class AcceleratedFewClassMaskHead(_FastMasks, FewClassMaskHead):
    pass


class AcceleratedHTCMaskHead(_FastMasks, HTCMaskHead):
    pass
