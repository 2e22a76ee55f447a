"""Mask2Former's head, with the losses of all layers at once and no mask that prediction drops.

The losses are mmdet's, from the same random numbers.
"""

from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmengine.structures import InstanceData
from torch import Tensor

from swin_det.ops.uploads import upload, without_waiting
from swin_det.plugin.fast_layers import faster_linear_layers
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
from mmdet.models.task_modules.assigners import match_cost
from mmdet.utils import reduce_mean

_COSTS = [match_cost.ClassificationCost, match_cost.CrossEntropyLossCost, match_cost.DiceCost]


class _Points(NamedTuple):
    """Random places from 0 to 1, for L layers, B images, and M matched masks in each layer."""

    for_matching: Tensor  # [L, B, points, 2]
    candidates: Tensor  # [L·M, more points, 2], of which the least certain are kept
    others: Tensor  # [L·M, the remaining points, 2]


def _sampled(maps: Tensor, points: Tensor) -> Tensor:
    """Return maps [N, C, H, W] at points [N, K, P, 2], as [N, C, K, P]."""
    if not maps.numel():
        return maps.new_zeros(*maps.shape[:2], *points.shape[1:3])
    return F.grid_sample(maps, points * 2.0 - 1.0, align_corners=False)


def enlarged(
    masks: Tensor, padded: Sequence[int], unpadded: Sequence[int], wanted: Sequence[int]
) -> Tensor:
    """Resize masks [Q, h, w] to the padded size, crop them, and resize them to the wanted size.

    Along each axis the three steps are one matrix, so no mask of the padded size is made.
    """
    by_axis = []
    for axis in (0, 1):
        matrix = F.interpolate(torch.eye(masks.shape[1 + axis])[None], padded[axis], mode="linear")
        by_axis.append(F.interpolate(matrix[..., : unpadded[axis]], wanted[axis], mode="linear")[0])
    lines = by_axis[0].T.to_sparse()  # a new line is made of a few old ones
    resized = masks.new_empty(len(masks), *wanted)
    for mask, target in zip(masks @ by_axis[1], resized, strict=True):
        torch.mm(lines, mask, out=target)
    return resized


class AcceleratedMask2FormerHead(models.Mask2FormerHead):
    def forward(self, x: list[Tensor], batch_data_samples: Any) -> Any:  # mmdet's names
        with faster_linear_layers(x[0]):
            return super().forward(x, batch_data_samples)

    def likely_objects(self, maps: list[Tensor], least: float) -> tuple[Tensor, Tensor]:
        """Return the class logits [B, Q', classes + 1] and the mask logits [B, Q', h, w] of the
        queries that may score `least` or more.

        mmdet makes all masks at every layer, and shrinks them to steer its attention. Shrinking is
        linear, so this shrinks the features that they are made of, once for each level.
        """
        decoder = self.transformer_decoder
        pixels, memories = self.pixel_decoder(maps)
        levels = []
        for memory, project, embedding in zip(
            memories, self.decoder_input_projs, self.level_embed.weight, strict=False
        ):
            padding = torch.zeros_like(memory[:, 0], dtype=torch.bool)
            positions = self.decoder_positional_encoding(padding)
            shrunk = F.interpolate(pixels, memory.shape[2:], mode="bilinear")
            keys = project(memory).flatten(2).mT + embedding
            levels.append((keys, positions.flatten(2).mT, shrunk.flatten(2)))
        queries = self.query_feat.weight.expand(len(pixels), -1, -1)
        places = self.query_embed.weight.expand_as(queries)
        for layer, (keys, positions, shrunk) in zip(decoder.layers, cycle(levels)):
            is_hidden = self.mask_embed(decoder.post_norm(queries)) @ shrunk < 0  # [B, Q, keys]
            is_hidden &= ~is_hidden.all(2, keepdim=True)  # an empty mask hides nothing
            mask = (
                is_hidden.repeat_interleave(self.num_heads, 0) if len(pixels) > 1 else is_hidden[0]
            )
            queries = layer(
                queries, keys, keys, query_pos=places, key_pos=positions, cross_attn_mask=mask
            )
        logits = self.cls_embed(queries := decoder.post_norm(queries))
        best = logits.softmax(2)[..., :-1].amax((0, 2))
        is_kept = best >= best.max().clamp(max=least)  # one at least, for mmdet's sake
        masks = torch.einsum("bqc,bchw->bqhw", self.mask_embed(queries[:, is_kept]), pixels)
        return logits[:, is_kept], masks

    def preprocess_gt(self, *given: Any, **options: Any) -> Any:
        with without_waiting(self.query_feat.weight.device):
            return super().preprocess_gt(*given, **options)

    def loss_by_feat(self, *given: Any, **options: Any) -> dict[str, Tensor]:
        if options or not self._has_usual_losses():
            return super().loss_by_feat(*given, **options)
        logits, masks, truths, _ = given
        device = logits[0].device
        with torch.autocast(device.type, enabled=False), without_waiting(device):
            return self._losses(torch.stack(list(logits)).float(), masks, truths)

    def _has_usual_losses(self) -> bool:
        parts = (
            (self.assigner, task_modules.HungarianAssigner),
            (self.sampler, task_modules.MaskPseudoSampler),
        )
        if not all(is_unchanged(part, kind) for part, kind in parts):
            return False
        costs = self.assigner.match_costs
        if list(map(type, costs)) != _COSTS or not (costs[1].use_sigmoid and costs[2].naive_dice):
            return False
        are_plain = are_plain_means(
            (self.loss_cls, models.CrossEntropyLoss),
            (self.loss_mask, models.CrossEntropyLoss),
            (self.loss_dice, models.DiceLoss),
        )
        return are_plain and self.loss_mask.use_sigmoid and not self.loss_cls.use_sigmoid

    def _losses(
        self,
        logits: Tensor,  # [L, B, Q, classes + 1]
        masks: Sequence[Tensor],  # L of [B, Q, h, w]
        truths: list[InstanceData],
    ) -> dict[str, Tensor]:
        layers, batch, queries, _ = logits.shape
        counts = [min(len(truth), queries) for truth in truths]
        points = self._draw_points(layers, batch, sum(counts), logits.device)
        targets = [truth.masks.float() for truth in truths]  # each [objects, H, W]
        pairs = match(self._costs(logits, masks, truths, targets, points.for_matching))

        labels = torch.cat([truth.labels for truth in truths])
        labels = query_labels(pairs, labels, batch * queries, self.num_classes)
        classes = self.loss_cls(logits.flatten(0, 2), labels.flatten(), reduction_override="none")
        weights = upload(self.class_weight, logits.device, logits.dtype)[labels].sum(1)
        count = reduce_mean(logits.new_full((), sum(max(n, 1) for n in counts))).clamp(min=1)

        chosen = zip(masks, pairs.queries, strict=True)
        found = torch.cat([layer.flatten(0, 1).index_select(0, rows) for layer, rows in chosen])
        pixels = overlaps = found.float().unflatten(0, pairs.queries.shape)  # empty with no objects
        if found.numel():
            found, wanted = _at_uncertain_points(
                found.float(), targets, pairs, points, self.num_points
            )
            pixels = self.loss_mask(found, wanted, reduction_override="none").view(layers, -1)
            overlaps = self.loss_dice(found, wanted, reduction_override="none").view(layers, -1)
        return named_by_layer(
            dict(
                loss_cls=by_layer(classes.view(layers, -1), weights),
                loss_mask=by_layer(pixels, count * self.num_points),
                loss_dice=by_layer(overlaps, count),
            )
        )

    def _draw_points(self, layers: int, batch: int, matched: int, device: torch.device) -> _Points:
        """They are drawn in mmdet's order, and do not depend on the matching."""
        candidates = int(self.num_points * self.oversample_ratio)
        others = self.num_points - int(self.importance_sample_ratio * self.num_points)
        shapes = [(1, self.num_points)] * batch + [(matched, candidates), (matched, others)]
        drawn = [[torch.rand(*shape, 2, device=device) for shape in shapes] for _ in range(layers)]
        for_matching = torch.cat([each for layer in drawn for each in layer[:batch]])
        rest = (torch.cat([layer[place] for layer in drawn]) for place in (batch, batch + 1))
        return _Points(for_matching.unflatten(0, (layers, batch)), *rest)

    @torch.no_grad()
    def _costs(
        self,
        logits: Tensor,
        masks: Sequence[Tensor],
        truths: list[InstanceData],
        targets: list[Tensor],
        points: Tensor,
    ) -> list[Tensor]:
        """Return each image's costs [L, Q, objects]."""
        by_class, by_pixel, by_overlap = self.assigner.match_costs
        # An image's masks share their points, so they are sampled as the channels of one map.
        layers = zip(masks, points[:, :, None], strict=True)
        sampled = torch.stack(
            [_sampled(each.float(), places)[:, :, 0] for each, places in layers], 1
        )
        chances, costs = logits.softmax(3), []
        for image, (found, truth, target) in enumerate(zip(sampled, truths, targets, strict=True)):
            wanted = _sampled(target[None], points[None, :, image])[0].permute(1, 2, 0)  # [L, P, G]
            # The cross-entropy of a logit x and a target t is softplus(x) - x·t.
            entropies = (F.softplus(found).sum(2, keepdim=True) - found @ wanted) / self.num_points
            shares = found.sigmoid() if by_overlap.pred_act else found
            areas = shares.sum(2, keepdim=True) + wanted.sum(1, keepdim=True)
            dice = 1 - (2 * shares @ wanted + by_overlap.eps) / (areas + by_overlap.eps)
            right = chances[:, image].index_select(2, truth.labels)
            costs.append(
                by_pixel.weight * entropies + by_overlap.weight * dice - by_class.weight * right
            )
        return costs


def _at_uncertain_points(
    found: Tensor, targets: list[Tensor], pairs: Pairs, points: _Points, count: int
) -> tuple[Tensor, Tensor]:
    """Return the matched masks' logits [L·M, h, w] and their targets, each at `count` points."""
    with torch.no_grad():
        doubts = -_sampled(found[:, None], points.candidates[:, None]).flatten(1).abs()
        best = doubts.topk(count - points.others.shape[1]).indices[..., None].expand(-1, -1, 2)
        places = torch.cat([points.candidates.gather(1, best), points.others], 1)  # [L·M, count, 2]

        # Each object is sampled at its points of all layers at once, so its mask is not repeated.
        layers, counts = len(pairs.objects), list(map(len, targets))
        rows = (
            pairs.objects * layers + torch.arange(layers, device=found.device)[:, None]
        ).flatten()
        grids = places.new_zeros(sum(counts) * layers, count, 2).index_copy_(0, rows, places)
        by_image = zip(targets, grids.unflatten(0, (-1, layers)).split(counts), strict=True)
        wanted = torch.cat([_sampled(masks[:, None], grid) for masks, grid in by_image])
    return _sampled(found[:, None], places[:, None]).flatten(1), wanted.view(-1, count)[rows]
