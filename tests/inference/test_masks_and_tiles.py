import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as rle

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.objects import Detection
from swin_det.data.geometry.seams import join, with_whole_image
from swin_det.data.geometry.tiles import cover, training_crops
from swin_det.inference.detections import Detections


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=7)))
def test_a_patch_is_its_mask(mask):
    patch = CroppedMask.of(mask)
    encoded = rle.encode(np.asfortranarray(mask, np.uint8))
    assert patch.to_rle(*mask.shape)["counts"] == encoded["counts"].decode()
    assert np.array_equal(patch.within(-2, 1, 9, 8), np.pad(mask, 9)[10:17, 7:18])


@given(st.integers(1, 900), st.integers(1, 900), st.integers(32, 300))
def test_tiles_cover_the_image(height, width, side):
    seen = np.zeros((height, width), bool)
    for left, top, right, bottom in cover(height, width, side):
        assert (right - left, bottom - top) == (min(side, width), min(side, height))
        seen[top:bottom, left:right] = True
    assert seen.all()


@given(st.integers(0, 10**6), st.integers(48, 200), st.booleans())
def test_what_a_perfect_detector_sees_in_tiles_joins_to_the_whole(seed, side, with_masks):
    """Ellipses of one class, from far smaller than a tile to larger, some side by side."""
    random, (y, x) = np.random.default_rng(seed), np.mgrid[:300, :400]
    masks, taken = [], np.zeros((300, 400), bool)
    for largest in (70, *[20] * 12):
        (a, b), row, column = random.uniform(6, largest, 2), *random.uniform(0, (300, 400))
        block = (abs(y - row) <= a + 1) & (abs(x - column) <= b + 1)
        if not (block & taken).any():
            taken |= block
            masks.append(((y - row) / a) ** 2 + ((x - column) / b) ** 2 <= 1)

    def detect(left, top, right, bottom):
        patches = [CroppedMask.of(mask[top:bottom, left:right]) for mask in masks]
        return [
            Detection(np.array(p.box), 0.9, 0, p if with_masks else None)
            for p in patches
            if p.pixels.size
        ]

    tiles = cover(300, 400, side)
    joined = join(tiles, [detect(*tile) for tile in tiles])
    assert sorted(item.box.tolist() for item in joined) == sorted(
        list(CroppedMask.of(m).box) for m in masks
    )
    if with_masks:
        found = Detections.of(joined, ["a"], (300, 400), has_masks=True).masks
        assert sorted(mask.tobytes() for mask in found) == sorted(mask.tobytes() for mask in masks)


@given(st.integers(0, 10**6), st.integers(32, 200))
def test_a_crop_knows_the_boxes_that_its_jitter_can_reach(seed, side):
    random = np.random.default_rng(seed)
    boxes = np.sort(random.integers(0, 400, (9, 2, 2)), axis=1).reshape(9, 4).astype(float)
    planned = {c.tiles[0]: c.objects for c in training_crops(300, 400, boxes, side) if c.objects}
    for tile in cover(300, 400, side):
        gaps = np.maximum(boxes[:, :2] - tile[2:], tile[:2] - boxes[:, 2:]).max(1)
        expected = np.flatnonzero(gaps < side // 4).tolist() if (gaps < 0).any() else None
        assert planned.get(tile) == expected


def test_the_whole_image_adds_what_no_tile_holds():
    def found(*box, score=0.9, label=0):
        return Detection(np.array(box, float), score, label, None)

    small, inner, piece = (
        found(10, 10, 30, 30),
        found(160, 160, 190, 190),
        found(120, 110, 390, 190),
    )
    other_class, sure = found(120, 200, 390, 290, label=1), found(5, 320, 300, 390)
    large, missed = found(110, 100, 395, 300, score=0.7), found(5, 120, 90, 300)
    whole = [found(11, 9, 32, 30, score=0.95), large, missed, found(0, 315, 310, 395, score=0.1)]
    merged = with_whole_image(cover(400, 400, 128), [small, inner, piece, other_class, sure], whole)
    assert set(map(id, merged)) == set(map(id, [small, inner, other_class, sure, large, missed]))
