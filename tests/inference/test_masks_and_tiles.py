import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as rle

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.objects import Detection
from swin_det.data.geometry.seams import join
from swin_det.data.geometry.tiles import cover
from swin_det.predictor.detections import Detections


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
