"""From a head's maps to boxes, with no branch on the data, so that a trace holds for all.

Runtimes differ on empty tensors. So a list of boxes always ends in a spare one, which is dropped
only at the outputs.
"""

from math import log
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swin_det.export.onnx_ops import clamped, divide, grouped_nms, sizes_of, where_true

_MAX_LOG_RATIO = log(1000 / 16)  # of a box's side to its anchor's, as in mmdet
_TINY = 1e-30
_ALL = 2**31 - 1


class Found(NamedTuple):
    boxes: Tensor  # [N, 4]
    scores: Tensor  # [N]
    groups: Tensor  # [N]: classes, or an RPN's levels

    def at(self, index: Tensor) -> "Found":
        return Found(*(column[index] for column in self))


def with_spare(boxes: Tensor) -> Tensor:
    return torch.cat([boxes, torch.tensor([[0.0, 0.0, 1.0, 1.0]])])


def by_anchor(maps: Tensor, values: int) -> Tensor:
    """[1, anchors·values, H, W] to [H·W·anchors, values]."""
    return maps.permute(0, 2, 3, 1).reshape(-1, values)


def best_of(scores: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Return the highest of [N] scores, and their places. A limit that is not above 0 is none."""
    count = torch.minimum(sizes_of(scores)[0], torch.tensor(limit if limit > 0 else _ALL))
    return scores.topk(count)  # type: ignore[arg-type]


def anchors_at(generator: Any, level: int, index: Tensor, maps: Tensor) -> Tensor:
    """Return the anchors of these rows of `by_anchor(maps)`, without making all the others."""
    shapes = generator.base_anchors[level]
    cell, shape = divide(index, len(shapes.tolist()))
    y, x = divide(cell, sizes_of(maps)[3])
    strides = torch.tensor([float(stride) for stride in generator.strides[level] * 2])
    return shapes[shape] + torch.stack([x, y, x, y], 1).float() * strides


def decoded(coder: Any, anchors: Tensor, deltas: Tensor, limits: Tensor) -> Tensor:
    """Move anchors [N, 4] as a `DeltaXYWHBBoxCoder` does. `limits` [4] are the image's sides."""
    deltas = deltas * torch.tensor(coder.stds).float() + torch.tensor(coder.means).float()
    near, far = anchors.split(2, 1)
    moves, growth = deltas.split(2, 1)
    moves, growth = moves * (far - near), growth.clamp(max=_MAX_LOG_RATIO)
    if coder.add_ctr_clamp:
        moves = moves.clamp(-coder.ctr_clamp, coder.ctr_clamp)
    else:
        growth = growth.clamp(min=-_MAX_LOG_RATIO)
    centres, halves = (near + far) * 0.5 + moves, (far - near) * growth.exp() * 0.5
    boxes = torch.cat([centres - halves, centres + halves], 1)
    return clamped(boxes, 0.0, limits) if coder.clip_border else boxes


def is_wide(boxes: Tensor, settings: Any) -> Tensor:
    """Return whether each passes the `min_bbox_size` of a head's `test_cfg`."""
    return (boxes[:, 2:] - boxes[:, :2]).amin(1) > settings.get("min_bbox_size", -1)


def suppressed(found: Found, passes: Tensor, settings: Any) -> Found:
    """Return the best of those that pass, after the NMS of a head's `test_cfg`, and then a spare.
    There must be at least one candidate, though none need pass."""
    index = torch.cat([where_true(passes), torch.tensor([0])])
    entered = found.at(index)
    # An NMS drops scores of 0, and the spare must come after all others.
    scores = torch.cat([entered.scores[:-1].clamp(min=2 * _TINY), torch.tensor([_TINY])])
    limit = settings.max_per_img if settings.max_per_img > 0 else _ALL
    kept = grouped_nms(entered.boxes, scores, entered.groups, limit, settings.nms.iou_threshold)
    real = where_true(scores[kept] > _TINY)
    return entered.at(kept[torch.cat([real, torch.tensor([0])])])
