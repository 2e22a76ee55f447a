"""The kernels of `ops/boxes.py`."""

from math import ceil

import torch
import triton
import triton.language as tl
from torch import Tensor

from swin_det.ops.boxes import MIN_UNION

_MIN_UNION = tl.constexpr(MIN_UNION)
_MATCH_TILE, _NMS_TILE = 512, 128


@triton.jit
def _corners(boxes: tl.tensor, index: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the four coordinates, each in the shape of `index`. They are 0 from `count` on."""
    at, present = boxes + 4 * index, index < count
    left, top = tl.load(at, present, 0.0), tl.load(at + 1, present, 0.0)
    return left, top, tl.load(at + 2, present, 0.0), tl.load(at + 3, present, 0.0)


@triton.jit
def _overlap(
    left: tl.tensor,
    top: tl.tensor,
    right: tl.tensor,
    bottom: tl.tensor,
    x1: tl.tensor,
    y1: tl.tensor,
    x2: tl.tensor,
    y2: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    width = tl.maximum(tl.minimum(right, x2) - tl.maximum(left, x1), 0.0)
    height = tl.maximum(tl.minimum(bottom, y2) - tl.maximum(top, y1), 0.0)
    shared = width * height
    return shared, (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - shared


@triton.jit(do_not_specialize=["length", "room", "image_stride"])
def _match(
    boxes: tl.tensor,  # [B, length, 4], with this stride between images
    is_box: tl.tensor,  # [B, length]
    objects: tl.tensor,  # [B, room, 4]
    counts: tl.tensor,  # [B]
    peaks: tl.tensor,  # [B, room]: each object's largest IoU, or None if no object claims
    best: tl.tensor,  # [B, length], as are the next two
    chosen: tl.tensor,
    is_claimed: tl.tensor,
    length: tl.tensor,
    room: tl.tensor,
    image_stride: tl.tensor,
    min_claim: tl.tensor,
    FINDS_PEAKS: tl.constexpr,  # in a first pass, which writes nothing else
    TILE: tl.constexpr,
) -> None:
    """One program for each tile of an image's boxes. No IoU is stored."""
    image, index = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    places, present = image * length + index, index < length
    takes_part = tl.load(is_box + places, present, 0) != 0
    x1, y1, x2, y2 = _corners(boxes + image * image_stride, index, length)

    largest, nearest = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.int32)
    claimant = tl.full([TILE], -1, tl.int32)
    for number in range(tl.load(counts + image).to(tl.int32)):
        left, top, right, bottom = _corners(objects + image * room * 4, number, room)
        shared, union = _overlap(left, top, right, bottom, x1, y1, x2, y2)
        iou = tl.where(takes_part, tl.div_rn(shared, tl.maximum(union, _MIN_UNION)), -1.0)
        if FINDS_PEAKS:
            tl.atomic_max(peaks + image * room + number, tl.max(iou, 0), sem="relaxed")
        else:
            nearest = tl.where(iou > largest, number, nearest)
            largest = tl.maximum(largest, iou)
            if peaks is not None:
                peak = tl.load(peaks + image * room + number)
                claimed_iou = tl.where(peak >= min_claim, peak, float("inf"))
                claimant = tl.where(iou == claimed_iou, number, claimant)
    if not FINDS_PEAKS:
        tl.store(best + places, largest, present)
        tl.store(chosen + places, tl.where(claimant >= 0, claimant, nearest), present)
        tl.store(is_claimed + places, claimant >= 0, present)


def match(
    boxes: Tensor, is_box: Tensor, objects: Tensor, counts: Tensor, min_claim: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    (batch, length), room = is_box.shape, objects.shape[1]
    boxes = boxes if boxes[0].is_contiguous() else boxes.contiguous()  # images may share anchors
    peaks = None if min_claim is None else boxes.new_zeros(batch, room)
    best = boxes.new_empty(batch, length)
    chosen = boxes.new_empty(batch, length, dtype=torch.int64)
    is_claimed = boxes.new_empty(batch, length, dtype=torch.bool)
    given = (boxes, is_box.contiguous(), objects.contiguous(), counts, peaks)
    sizes = (length, room, boxes.stride(0), float(min_claim or 0))
    for finds_peaks in [False] if peaks is None else [True, False]:
        # A claim compares IoUs for equality, so both passes round each step as torch does.
        _match[ceil(length / _MATCH_TILE), batch](
            *(*given, best, chosen, is_claimed, *sizes, finds_peaks, _MATCH_TILE),
            enable_fp_fusion=False,
        )
    return best, chosen, is_claimed


@triton.jit
def _suppresses(
    boxes: tl.tensor, better: tl.tensor, worse: tl.tensor, length: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """Return [TILE, TILE], which is 1 where a better box overlaps a worse one too much."""
    left, top, right, bottom = _corners(boxes, better[:, None], length)
    x1, y1, x2, y2 = _corners(boxes, worse[None, :], length)
    shared, union = _overlap(left, top, right, bottom, x1, y1, x2, y2)
    return (shared > threshold * union).to(tl.int32)


@triton.jit(do_not_specialize=["length"])
def _nms(
    all_boxes: tl.tensor,  # [L, length, 4]
    all_flags: tl.tensor,  # [L, length], int32: at first the candidates, and then those kept
    length: tl.tensor,
    threshold: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """One program for each list, which it settles a tile at a time."""
    start, in_tile = tl.program_id(0) * length, tl.arange(0, TILE)
    boxes, flags = all_boxes + 4 * start, all_flags + start
    for first in range(0, length, TILE):
        tile = first + in_tile
        is_free = tl.load(flags + tile, tile < length, 0)
        if tl.max(is_free, 0) > 0:
            hits = tl.zeros([TILE, TILE], tl.int32)
            for earlier in range(0, first, TILE):
                was_kept = tl.load(flags + earlier + in_tile)[:, None]
                hits |= was_kept * _suppresses(boxes, earlier + in_tile, tile, length, threshold)
            is_free *= 1 - tl.max(hits, 0)

            is_before = (in_tile[:, None] < in_tile[None, :]).to(tl.int32)
            within = is_before * _suppresses(boxes, tile, tile, length, threshold)
            is_kept, has_changed = is_free, tl.max(is_free, 0)
            while has_changed > 0:
                settled = is_free * (1 - tl.max(within * is_kept[:, None], 0))
                has_changed, is_kept = tl.max(settled ^ is_kept, 0), settled
            tl.store(flags + tile, is_kept, tile < length)
            tl.debug_barrier()  # other threads read these flags for the next tile


def nms(boxes: Tensor, is_box: Tensor, threshold: float) -> Tensor:
    flags = is_box.to(torch.int32, memory_format=torch.contiguous_format)
    lists, length = flags.shape
    _nms[(lists,)](boxes.contiguous(), flags, length, float(threshold), _NMS_TILE, num_warps=16)
    return flags.bool()
