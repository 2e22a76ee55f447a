"""Find, from their digests alone, the images that may be copies of others."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from swin_det.data.media.sketches import CELLS, GRIDS, SKETCH, turned

# `objects` sums up the labels. `name` is of the file's name, and `side` is set in a `Seen`.
DIGEST = np.dtype([("sketch", SKETCH), ("objects", "i1", 10), ("name", "<u4"), ("side", "u1")])
OBJECTS_UNIT = 40

# Sketches differ by a root mean square in grey levels. A JPEG of quality 30 stays under 0.7 and, in
# a flat drawing, 0.07 of the contrast. Different photos lie over 2.9 and 0.4 apart.
_MOST_LEVELS, _MOST_OF_CONTRAST, _CLOSE_OF_CONTRAST = 1.3, 0.35, 0.1
_MOST_MEANS = 2  # in steps of four grey levels
_MOST_OBJECTS = 0.35 * OBJECTS_UNIT  # which is a move by about 0.5% of the image
_NEIGHBOURS, _FEWEST_IN_A_SCENE = 8, 5
_QUERIES_AT_ONCE = 2048


class Likeness(NamedTuple):
    """An image of the reference that looks like one of the query."""

    query: int
    reference: int
    turn: int  # see `turned`
    has_same_objects: bool
    is_close: bool  # and no fixed camera, whose other pictures would be as close, explains it


def alike(query: np.ndarray, reference: np.ndarray) -> Iterator[Likeness]:
    """Yield a few of the reference's digests for each of the query's, the likeliest first.
    Files of the same bytes are left to the caller."""
    from scipy.spatial import KDTree  # slow to import

    # A blank image is like no other.
    usable = [np.flatnonzero(each["sketch"]["step"] > 0) for each in (query, reference)]
    usable[1] = usable[1][np.unique(reference["sketch"]["file"][usable[1]], return_index=True)[1]]
    if not (usable[0].size and usable[1].size):
        return
    trees = [KDTree(keys) for keys in _keys(reference[usable[1]])]
    for start in range(0, len(usable[0]), _QUERIES_AT_ONCE):
        rows = usable[0][start : start + _QUERIES_AT_ONCE]
        found = [
            tree.query(
                keys, _NEIGHBOURS, eps=1, distance_upper_bound=_MOST_OF_CONTRAST, workers=-1
            )[1]
            for tree, keys in zip(trees, _keys(query[rows]), strict=True)
        ]
        nearby = np.sort(np.hstack(found))  # [queries, neighbours]; one past the last for none
        ours, places = np.nonzero((nearby < len(usable[1])) & (np.diff(nearby, prepend=-1) > 0))
        yield from _judged(query, reference, rows[ours], usable[1][nearby[ours, places]])


def _judged(
    query: np.ndarray, reference: np.ndarray, ours: np.ndarray, theirs: np.ndarray
) -> Iterator[Likeness]:
    one, other = query[ours], reference[theirs]
    is_other_file = one["sketch"]["file"] != other["sketch"]["file"]
    distances, contrasts, turns = compare(one["sketch"], other["sketch"])
    is_in_scene = is_other_file & (distances < _MOST_OF_CONTRAST * contrasts)
    in_scene = np.bincount(ours, is_in_scene)[ours]
    means = np.abs(one["sketch"]["means"].astype(int) - other["sketch"]["means"]).max(1)
    is_near = is_in_scene & (distances <= _MOST_LEVELS) & (means <= _MOST_MEANS)
    moves = np.abs(one["objects"].astype(int) - other["objects"]).max(1)
    has_same_objects = (moves <= _MOST_OBJECTS) & (turns == 0)
    is_close = (distances <= _CLOSE_OF_CONTRAST * contrasts) & (in_scene < _FEWEST_IN_A_SCENE)
    # Among a fixed camera's pictures, only one that stands out is worth a look at its pixels.
    usual = np.bincount(ours, distances * is_in_scene)[ours] / np.maximum(in_scene, 1)
    stands_out = (in_scene < _FEWEST_IN_A_SCENE) | (distances < usual / 2)
    order = np.lexsort((distances, ~has_same_objects, ours))
    order = order[(is_near & (has_same_objects | stands_out))[order]]
    columns = (each[order].tolist() for each in (ours, theirs, turns, has_same_objects, is_close))
    return map(Likeness, *columns)


def compare(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for pairs of sketches, their distance, their lower contrast, and the turn of `other`
    that brings it nearest."""
    ours, theirs = _cells(one), _cells(other)
    products = np.stack([np.einsum("nc,nc->n", ours, theirs[:, order]) for order in _turns()], 1)
    energies = np.einsum("nc,nc->n", ours, ours), np.einsum("nc,nc->n", theirs, theirs)
    distances = np.sqrt((np.add(*energies)[:, None] - 2 * products).clip(0) / CELLS)  # [N, turns]
    # A symmetric picture counts as upright.
    turns = np.where(distances[:, 0] <= 2 * distances.min(1) + 0.01, 0, distances.argmin(1))
    return distances[np.arange(len(turns)), turns], np.sqrt(np.minimum(*energies) / CELLS), turns


def _cells(sketches: np.ndarray) -> np.ndarray:
    return sketches["cells"] * sketches["step"].astype(float)[:, None]


def _grids(cells: np.ndarray) -> list[np.ndarray]:
    """Split [N, CELLS] into the three planes, each [N, side, side]."""
    parts = np.split(cells, np.cumsum(np.square(GRIDS))[:-1], 1)
    return [part.reshape(-1, side, side) for part, side in zip(parts, GRIDS, strict=True)]


@cache
def _turns() -> list[np.ndarray]:
    grids = _grids(np.arange(CELLS)[None])
    return [np.concatenate([turned(grid, turn).ravel() for grid in grids]) for turn in range(8)]


def _keys(digests: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two sets of coordinates to search in: by the picture, and by its objects.

    The first are the strengths of its longest waves, which no mirror or rotation changes.
    """
    from scipy.fft import dctn

    cells = _cells(digests["sketch"])
    norms = np.linalg.norm(cells, axis=1, keepdims=True)
    columns = [np.log(norms)]
    for grid, count in zip(_grids(cells / norms), (3, 2, 2), strict=True):
        waves = np.abs(dctn(grid, axes=(1, 2), norm="ortho"))[:, :count, :count]
        mirrored = waves.swapaxes(1, 2)
        above, below = (
            np.triu(np.maximum(waves, mirrored)),
            np.tril(np.minimum(waves, mirrored), -1),
        )
        columns.append((above + below).reshape(len(cells), -1)[:, 1:])
    by_picture = np.hstack(columns)
    return by_picture, np.hstack([digests["objects"] / OBJECTS_UNIT / 4, by_picture[:, :4] / 4])
