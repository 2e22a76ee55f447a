"""Matching boxes to objects, and NMS, for padded lists of boxes. A box is x1, y1, x2, y2."""

import torch
from torch import Tensor

from swin_det.ops.kernels import with_kernel

MIN_UNION = 1e-6  # as in mmdet's IoU
_MAX_PAIRS = 2**21  # that are compared at once, which bounds the memory
_NMS_TILE = 256


def overlap(ones: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """Return the areas of the intersection and the union of boxes [..., 4], which broadcast."""
    (left, top, right, bottom), (x1, y1, x2, y2) = ones.unbind(-1), others.unbind(-1)
    width = (torch.minimum(right, x2) - torch.maximum(left, x1)).clamp(min=0)
    height = (torch.minimum(bottom, y2) - torch.maximum(top, y1)).clamp(min=0)
    shared = width * height
    return shared, (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - shared


@with_kernel
def match(
    boxes: Tensor, is_box: Tensor, objects: Tensor, counts: Tensor, min_claim: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Give each box the object that it overlaps most, as mmdet's `MaxIoUAssigner` does.

    Args:
        boxes: The boxes [B, N, 4].
        is_box: Which of them take part [B, N].
        objects: The labelled boxes [B, G, 4].
        counts: How many of these each image has [B]. The others are padding.
        min_claim: If given, each object also claims the boxes that overlap it most, provided their
            IoU is at least this. Where two objects claim a box, the later one gets it.

    Returns:
        For each box [B, N]: its largest IoU, its object's index, and whether it was claimed.
    """
    best = torch.zeros_like(is_box, dtype=torch.float32)
    chosen = torch.zeros_like(is_box, dtype=torch.int64)
    claimant = torch.full_like(chosen, -1)
    step = max(_MAX_PAIRS // boxes.shape[1], 1)
    for image, count in enumerate(counts.tolist()):
        for first in range(0, count, step):
            some = objects[image, first : min(first + step, count), None]
            shared, union = overlap(some, boxes[image])
            iou = (shared / union.clamp(min=MIN_UNION)).where(is_box[image], -1.0)  # [step, N]
            largest, index = iou.max(0)
            chosen[image] = torch.where(largest > best[image], first + index, chosen[image])
            best[image] = torch.maximum(best[image], largest)
            if min_claim is not None:
                peaks = iou.amax(1, keepdim=True)
                claims = (iou == peaks) & (peaks >= min_claim) & is_box[image]
                index, box = claims.nonzero(as_tuple=True)
                claimant[image].scatter_reduce_(0, box, first + index, "amax")
    return best, torch.where(claimant >= 0, claimant, chosen), claimant >= 0


@with_kernel
def nms(boxes: Tensor, is_box: Tensor, threshold: float) -> Tensor:
    """Return which boxes [L, N] greedy NMS keeps, for lists [L, N, 4] that are sorted best first.

    A box is dropped if its IoU with a better one that is kept is above the threshold.
    """

    def suppresses(better: Tensor, worse: Tensor) -> Tensor:
        shared, union = overlap(better[:, None], worse)
        return shared > threshold * union

    is_kept = is_box.clone()
    for corners, kept in zip(boxes, is_kept, strict=True):
        for first in range(0, len(corners), _NMS_TILE):
            tile, flags = corners[first : first + _NMS_TILE], kept[first : first + _NMS_TILE]
            if not flags.any():
                continue
            is_free = flags & ~suppresses(corners[:first][kept[:first]], tile).any(0)
            within = suppresses(tile, tile).triu(1)
            # Each round settles at least one more box, and usually all.
            while not flags.equal(settled := is_free & ~within[flags].any(0)):
                flags.copy_(settled)
    return is_kept
