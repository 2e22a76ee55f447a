"""mmdet's R-CNN parts, computed faster on a CPU. Functions, weights and their names are the same.

Each class adds no state, so a built module becomes it by a change of class. On other devices, and
under a compiler, tracer or hook, each runs mmdet's own code.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from mmengine.config import ConfigDict
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

from swin_det.models.bypass import may_bypass
from swin_det.ops import lean_linear, winograd
from swin_det.ops.roi_align import Sampling, roi_align
from swin_det.ops.sparse_rpn import SparseBackward
from swin_det.plugin.mask_head import FewClassMaskHead, pasted_masks

from mmcv import ops
from mmdet.models import FCNMaskHead, HTCMaskHead, RPNHead, SingleRoIExtractor
from mmdet.structures.mask import BitmapMasks

_MIN_POOLED_VALUES = 2**18  # below this, finding the weights costs more than it saves
_MIN_RPN_VALUES = 2**17
_MAX_BOXES_IN_ONE_NMS = 2000


def _is_plain_fp32(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and may_bypass(tensor, [])


class AcceleratedConv2d(nn.Conv2d):
    """For a 3x3 convolution that keeps the size."""

    def forward(self, maps: Tensor) -> Tensor:
        is_fp32 = _is_plain_fp32(maps) and not torch.is_autocast_enabled("cpu")
        if is_fp32 and winograd.pays_off(maps, self.out_channels):
            return winograd.conv2d(maps, self.weight, self.bias)
        return super().forward(maps)


class AcceleratedLinear(nn.Linear):
    def forward(self, rows: Tensor) -> Tensor:
        if rows.ndim == 2 and _is_plain_fp32(rows):
            return lean_linear.linear(rows, self.weight, self.bias)
        return super().forward(rows)


class AcceleratedRPNHead(RPNHead):
    def forward_single(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        ends = (self.rpn_cls, self.rpn_reg)
        layers = [(self.rpn_conv, AcceleratedConv2d), *((layer, nn.Conv2d) for layer in ends)]
        is_usual = _is_plain_fp32(maps) and may_bypass(maps, layers)
        if maps.numel() < _MIN_RPN_VALUES or not is_usual:
            return super().forward_single(maps)
        weight = torch.cat([end.weight for end in ends])
        bias = torch.cat([end.bias for end in ends])

        def both(maps: Tensor) -> Tensor:
            return F.conv2d(self.rpn_conv(maps).relu_(), weight, bias)

        first = (self.rpn_conv.weight, self.rpn_conv.bias)
        outputs = SparseBackward.apply(both, maps, *first, weight, bias)
        return outputs.split([end.out_channels for end in ends], dim=1)

    def _bbox_post_process(self, results: Any, cfg: Any, **options: Any) -> Any:
        if _is_plain_fp32(results.scores):  # level by level, which spares comparing across them
            cfg = ConfigDict({**cfg, "nms": {"split_thr": _MAX_BOXES_IN_ONE_NMS, **cfg.nms}})
        return super()._bbox_post_process(results=results, cfg=cfg, **options)


class AcceleratedSingleRoIExtractor(SingleRoIExtractor):
    def forward(
        self, levels: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        """[K, C, h, w], channels-last."""
        size, finest = self.roi_layers[0].output_size, levels[0]
        values = len(rois) * self.out_channels * size[0] * size[1]
        is_small = finest.is_contiguous() and values < _MIN_POOLED_VALUES
        layers = [(layer, ops.RoIAlign) for layer in self.roi_layers]
        is_usual = len(rois) and roi_scale_factor is None and may_bypass(finest, layers)
        if is_small or not (is_usual and _is_plain_fp32(finest)):
            return super().forward(levels, rois, roi_scale_factor)
        rois = rois.float()
        level_of = self.map_roi_levels(rois, len(levels))
        pooled = finest.new_zeros(len(rois), *size, self.out_channels)
        for level, (maps, layer) in enumerate(zip(levels, self.roi_layers, strict=False)):
            if len(chosen := (level_of == level).nonzero()[:, 0]):
                sampling = Sampling(size, layer.spatial_scale, layer.sampling_ratio, layer.aligned)
                pooled.index_copy_(0, chosen, roi_align(maps, rois[chosen], sampling))
        return pooled.permute(0, 3, 1, 2)


class _FastMasks:
    def _predict_by_feat_single(self: Any, **call: Any) -> Tensor:
        masks = pasted_masks(self, call) if _is_plain_fp32(call["bboxes"]) else None
        if masks is None:
            return super()._predict_by_feat_single(**call)  # type: ignore[misc]
        # numpy's zeros cost nothing until they are written to.
        shape = (len(call["bboxes"]), *call["img_meta"]["ori_shape"][:2])
        canvas = torch.from_numpy(np.zeros(shape, bool))
        for whole, (mask, left, top) in zip(canvas, masks, strict=True):
            whole[top : top + len(mask), left : left + mask.shape[1]] = mask
        return canvas

    def get_targets(
        self, sampling_results: Any, batch_gt_instances: Any, rcnn_train_cfg: Any
    ) -> Tensor:
        """mmdet first copies an object's whole mask, as floats, for each of its RoIs."""
        pairs = list(zip(sampling_results, batch_gt_instances, strict=True))
        are_bitmaps = all(isinstance(truth.masks, BitmapMasks) for _, truth in pairs)
        if not (are_bitmaps and _is_plain_fp32(sampling_results[0].pos_priors)):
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
