"""A mask as polygons that a person can correct: few corners, and still the same object."""

from itertools import pairwise

import numpy as np
from contourpy import contour_generator
from pycocotools import mask as rle
from scipy.spatial import KDTree

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.masks import to_rle

_TOLERANCES = (1.0, 0.6, 0.35)  # pixels
_MIN_IOU = 0.98
_BATCH_DIVISOR = 4  # the search tree is built anew when the joined rings have grown by a quarter


def polygons_of(mask: CroppedMask) -> list[np.ndarray]:
    """[corners, 2] for each separate part, in the image's pixels. No format has polygons with
    holes, so each hole is joined to its outline by a cut of no width."""
    if not mask.pixels.any():
        return []
    # The line runs along the pixels' edges, midway between the centres inside and outside.
    generator = contour_generator(z=np.pad(mask.pixels, 1).astype(float), fill_type="OuterOffset")
    parts = [
        [ring[:-1] - 0.5 for ring in np.split(points, starts[1:-1])]
        for points, starts in zip(*generator.filled(0.5, 2), strict=True)
    ]
    exact = CroppedMask(mask.pixels, 0, 0).to_rle(*mask.pixels.shape)
    for tolerance in (*_TOLERANCES, 0):
        polygons = [joined([_simplified(ring, tolerance) for ring in rings]) for rings in parts]
        drawn = to_rle([each.ravel().tolist() for each in polygons], *mask.pixels.shape)
        if rle.iou([drawn], [exact], [False]) >= _MIN_IOU:
            break
    return [each + np.array(mask.box[:2]) for each in polygons]


def _simplified(ring: np.ndarray, tolerance: float) -> np.ndarray:
    import cv2  # an exported file predicts without it

    corners = cv2.approxPolyDP(ring.astype(np.float32), tolerance, closed=True)[:, 0]
    return corners.astype(float) if len(corners) > 3 else ring


def joined(rings: list[np.ndarray]) -> np.ndarray:
    """Return one polygon that goes out to each further ring and back by the same line."""
    if len(rings) == 1:
        return rings[0]
    # In a random order, some ring that is already joined lies near the next, so cuts are short.
    rings = [
        rings[0],
        *(rings[1 + n] for n in np.random.default_rng(0).permutation(len(rings) - 1)),
    ]
    points, starts = np.concatenate(rings), np.cumsum([0, *map(len, rings)]).tolist()
    following = list(range(1, len(points) + 1))  # the polygon, as a linked list of its corners
    following[starts[1] - 1] = 0
    corners, done = list(range(len(points))), 1  # a cut passes each of its ends twice
    while done < len(rings):
        stop = min(done + done // _BATCH_DIVISOR + 1, len(rings))
        tree, offset = KDTree(points[: starts[done]]), starts[done]
        distances, nearest = tree.query(points[offset : starts[stop]])
        for start, end in pairwise(starts[done : stop + 1]):
            following[end - 1] = start
            here = start + int(distances[start - offset : end - offset].argmin())
            there = int(nearest[here - offset])
            corners += [here, there]
            following += [following[here], following[there]]
            following[there], following[here] = len(corners) - 2, len(corners) - 1
        done = stop
    order = [0]
    while following[order[-1]]:
        order.append(following[order[-1]])
    return points[np.take(corners, order)]
