"""DINO's losses for all layers at once, and its denoising queries with few waits for a GPU.

Each class adds no state, and gives what mmdet's does from the same random numbers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.structures import InstanceData
from torch import Tensor

from swin_det.ops.uploads import upload, without_waiting
from swin_det.plugin.matching import (
    Pairs,
    are_plain_means,
    by_layer,
    is_unchanged,
    match,
    named_by_layer,
    query_labels,
)

from mmdet import models
from mmdet.models import task_modules
from mmdet.models.layers import CdnQueryGenerator
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_xyxy_to_cxcywh
from mmdet.utils import reduce_mean

# Each of these prices a query by itself, so the layers can be taken as one list.
_COSTS = (task_modules.FocalLossCost, task_modules.BBoxL1Cost, task_modules.IoUCost)


class _Objects(NamedTuple):
    """The objects of all images, one image after another."""

    labels: Tensor  # [G]
    boxes: Tensor  # [G, 4]: centres and sides, from 0 to 1
    sizes: Tensor  # [G, 4]: the width and height of each one's image, twice


def _sizes_of(shapes: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Return the width and the height of each, twice [N, 4]."""
    sides = np.array(shapes, np.float32).reshape(-1, 2)[:, [1, 0, 1, 0]]
    return upload(sides, device)


class AcceleratedDINOHead(models.DINOHead):
    def loss_by_feat(self, *given: Any, **options: Any) -> dict[str, Tensor]:
        if options or len(given) != 7 or given[2] is None or not self._has_usual_losses():
            return super().loss_by_feat(*given, **options)
        device = given[0].device
        with torch.autocast(device.type, enabled=False), without_waiting(device):
            widened = [*(each.float() for each in given[:4]), *given[4:]]
            return self._losses(*widened)

    def _has_usual_losses(self) -> bool:
        if self.bg_cls_weight or not is_unchanged(self.assigner, task_modules.HungarianAssigner):
            return False
        return (
            all(type(cost) in _COSTS for cost in self.assigner.match_costs)
            and are_plain_means(
                (self.loss_cls, models.FocalLoss),
                (self.loss_bbox, models.L1Loss),
                (self.loss_iou, models.GIoULoss),
            )
            and not self.loss_cls.activated
        )

    def _losses(
        self,
        logits: Tensor,  # [L, B, denoising and matching queries, classes]
        boxes: Tensor,  # [L, B, those queries, 4]
        encoder_logits: Tensor,  # [B, matching queries, classes]
        encoder_boxes: Tensor,
        truths: list[InstanceData],
        metas: list[dict[str, Any]],
        dn_meta: dict[str, int],
    ) -> dict[str, Tensor]:
        shapes, counts = [meta["img_shape"][:2] for meta in metas], list(map(len, truths))
        sizes = _sizes_of(np.repeat(shapes, counts, 0).tolist(), logits.device)
        corners = torch.cat([truth.bboxes for truth in truths])
        labels = torch.cat([truth.labels for truth in truths])
        objects = _Objects(labels, bbox_xyxy_to_cxcywh(corners / sizes), sizes)

        noised = dn_meta["num_denoising_queries"]
        (dn_logits, logits), (dn_boxes, boxes) = (
            t.tensor_split([noised], 2) for t in (logits, boxes)
        )
        logits, boxes = (
            torch.cat([logits, encoder_logits[None]]),
            torch.cat([boxes, encoder_boxes[None]]),
        )
        pairs = match(self._costs(logits, boxes, truths, metas))
        matching = self._layer_losses(logits, boxes, pairs, objects)
        pairs = _denoising_pairs(counts, dn_meta, len(dn_logits), logits.device)
        denoising = self._layer_losses(dn_logits, dn_boxes, pairs, objects)
        return (
            named_by_layer({name: values[:-1] for name, values in matching.items()})
            | {f"enc_{name}": values[-1] for name, values in matching.items()}
            | named_by_layer({f"dn_{name}": values for name, values in denoising.items()})
        )

    @torch.no_grad()
    def _costs(
        self, logits: Tensor, boxes: Tensor, truths: list[InstanceData], metas: list[dict[str, Any]]
    ) -> list[Tensor]:
        """Return each image's costs [L, Q, objects]."""
        sizes = _sizes_of([meta["img_shape"][:2] for meta in metas], logits.device)
        corners, costs = bbox_cxcywh_to_xyxy(boxes) * sizes[:, None], []
        for image, (truth, meta) in enumerate(zip(truths, metas, strict=True)):
            found = InstanceData(
                scores=logits[:, image].flatten(0, 1), bboxes=corners[:, image].flatten(0, 1)
            )
            parts = [cost(found, truth, meta) for cost in self.assigner.match_costs]
            costs.append(torch.stack(parts).sum(0).unflatten(0, (len(logits), -1)))
        return costs

    def _layer_losses(
        self, logits: Tensor, boxes: Tensor, pairs: Pairs, objects: _Objects
    ) -> dict[str, Sequence[Tensor]]:
        logits, boxes = logits.flatten(1, 2), boxes.flatten(1, 2)
        own = logits.new_full((), pairs.queries.shape[1])
        count = reduce_mean(own).clamp(min=1)
        labels = query_labels(pairs, objects.labels, logits.shape[1], self.num_classes)
        is_class = labels[..., None] == torch.arange(logits.shape[2], device=logits.device)
        classes = self.loss_cls(logits, is_class, reduction_override="none")

        found = boxes.gather(1, pairs.queries[..., None].expand(-1, -1, 4))
        distances = overlaps = found  # with no objects, these are empty
        if found.numel():
            wanted, sizes = objects.boxes[pairs.objects], objects.sizes[pairs.objects]
            distances = self.loss_bbox(found, wanted, reduction_override="none")
            corners = (bbox_cxcywh_to_xyxy(each) * sizes for each in (found, wanted))
            overlaps = self.loss_iou(*corners, reduction_override="none")
        return dict(
            loss_cls=by_layer(classes, count if self.sync_cls_avg_factor else own.clamp(min=1)),
            loss_bbox=by_layer(distances, count),
            loss_iou=by_layer(overlaps, count),
        )


def _denoising_places(counts: Sequence[int], parts: int, queries: int) -> np.ndarray:
    """Return where each object's query lies among those of all images [parts, G], if each image's
    denoising queries are this many equal parts."""
    within = np.concatenate([image * queries + np.arange(n) for image, n in enumerate(counts)])
    return np.arange(parts)[:, None] * (queries // parts) + within


def _denoising_pairs(
    counts: Sequence[int], dn_meta: dict[str, int], layers: int, device: torch.device
) -> Pairs:
    """Each group has a positive query for each object, and then a negative one."""
    groups, queries = dn_meta["num_denoising_groups"], dn_meta["num_denoising_queries"]
    places = _denoising_places(counts, groups, queries)
    both = upload(np.stack([places.ravel(), np.tile(np.arange(sum(counts)), groups)]), device)
    return Pairs(*both[:, None].expand(-1, layers, -1))


class AcceleratedCdnQueryGenerator(CdnQueryGenerator):
    def __call__(self, batch_data_samples: list[Any]) -> tuple[Tensor, Tensor, Tensor, Any]:
        truths = [sample.gt_instances for sample in batch_data_samples]
        counts, device = list(map(len, truths)), truths[0].labels.device
        shapes = np.repeat([sample.img_shape for sample in batch_data_samples], counts, 0)
        boxes = torch.cat([truth.bboxes for truth in truths]) / _sizes_of(shapes.tolist(), device)
        groups = self.get_num_groups(max(counts))
        noised = (
            self.generate_dn_label_query(torch.cat([truth.labels for truth in truths]), groups),
            self.generate_dn_bbox_query(boxes, groups),
        )
        queries = 2 * groups * max(counts)
        places = upload(_denoising_places(counts, 2 * groups, queries).ravel(), device)
        label_queries, box_queries = (
            rows.new_zeros(len(truths) * queries, rows.shape[1])
            .index_copy(0, places, rows)
            .view(len(truths), queries, rows.shape[1])
            for rows in noised
        )
        # A group sees itself and the matching queries, which count as one last group.
        numbers = torch.arange(queries + self.num_matching_queries, device=device)
        group = (numbers // max(2 * max(counts), 1)).masked_fill(numbers >= queries, groups)
        is_hidden = (group[:, None] != group) & (numbers < queries)
        meta = dict(num_denoising_queries=queries, num_denoising_groups=groups)
        return label_queries, box_queries, is_hidden, meta
