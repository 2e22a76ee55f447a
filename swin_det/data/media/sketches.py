"""A few bytes by which a picture is known again after it was resized or saved anew.

A perceptual hash keeps only signs, which JPEG flips in flat drawings and a small object does not
flip in a photo. A sketch keeps the magnitudes: it is the picture blurred to 6x6 in brightness and
4x4 in colour.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from itertools import compress
from pathlib import Path

import numpy as np

from swin_det.data.media.images import ImageError, read_reduced
from swin_det.errors import InputError, RunError
from swin_det.files import replacing
from swin_det.log import progress_bar

GRIDS = (6, 4, 4)  # the cells along a side, for the brightness and the two colour differences
CELLS = sum(side**2 for side in GRIDS)
# Checkpoints hold these, so neither they nor their computation may change.
SKETCH = np.dtype([("file", "<u8"), ("means", "i1", 3), ("step", "<f2"), ("cells", "i1", CELLS)])
_REDUCED_SIDE = 32
_LUMA = np.array([0.299, 0.587, 0.114])
_TO_PLANES = np.stack([_LUMA, 0.6 * ([1, 0, 0] - _LUMA), 0.6 * ([0, 0, 1] - _LUMA)])
_FEWEST_TO_CACHE, _MOST_THREADS, _FILES_IN_A_TASK = 1000, 8, 32


def planes_of(path: str, side: int) -> np.ndarray:
    """Return an image's brightness and colour differences as [3, side, side]."""
    return (read_reduced(Path(path), side) @ _TO_PLANES.T).transpose(2, 0, 1)


def short_digest(contents: bytes) -> int:
    return int.from_bytes(sha256(contents).digest()[:8], "little")


def sketches_of(paths: Sequence[str]) -> np.ndarray:
    """Return a `SKETCH` of each file. Those of a large set are kept in the user's cache."""
    if len(paths) < _FEWEST_TO_CACHE:
        return _computed(paths)
    folder = os.path.commonpath(paths).encode(errors="replace")
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = root / f"swin_det/sketches/{short_digest(folder):016x}.npz"
    keys, sketches = np.array(list(map(_version_of, paths)), "<u8"), np.zeros(len(paths), SKETCH)
    is_new = np.ones(len(paths), bool)
    with suppress(Exception), np.load(cache) as kept:  # whatever is wrong with it, it is made anew
        places = np.searchsorted(known := kept["keys"], keys).clip(max=len(known) - 1)
        sketches[:] = kept["sketches"][places]
        is_new = known[places] != keys
    if is_new.any():
        sketches[is_new] = _computed(list(compress(paths, is_new)))
        with suppress(InputError, RunError), replacing(cache, is_durable=False) as file:
            np.savez(file, keys=np.sort(keys), sketches=sketches[np.argsort(keys)])
    return sketches


def _version_of(path: str) -> int:
    status = os.stat(path)  # noqa: PTH116 (many times faster)
    return short_digest(
        ascii((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
    )


def _computed(paths: Sequence[str]) -> np.ndarray:
    tasks = [
        paths[start : start + _FILES_IN_A_TASK] for start in range(0, len(paths), _FILES_IN_A_TASK)
    ]
    parts = [np.zeros(0, SKETCH)]
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        with progress_bar(
            len(paths), "image", desc="looking for copies", leave=False, delay=1
        ) as bar:
            for part in pool.map(_sketched, tasks):
                parts.append(part)
                bar.update(len(part))
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the rest
    return np.concatenate(parts)


def _sketched(paths: Sequence[str]) -> np.ndarray:
    sketches = np.zeros(len(paths), SKETCH)
    planes = np.zeros((len(paths), 3, _REDUCED_SIDE, _REDUCED_SIDE))
    for index, path in enumerate(paths):
        sketches["file"][index] = short_digest(Path(path).read_bytes())
        with suppress(ImageError):  # it stays blank, and the run names it when it gets there
            planes[index] = planes_of(path, _REDUCED_SIDE)
    grids = [_blur(side) @ planes[:, index] @ _blur(side).T for index, side in enumerate(GRIDS)]
    means = np.stack([grid.mean((1, 2)) for grid in grids], 1)  # [N, 3]
    cells = np.hstack([g.reshape(len(paths), -1) - means[:, [n]] for n, g in enumerate(grids)])
    sketches["means"] = np.round(means / 4)
    sketches["step"] = np.abs(cells).max(1) / 126
    steps = sketches["step"].astype(float)[:, None]
    sketches["cells"] = np.round(cells / np.where(steps > 0, steps, np.inf)).clip(-127, 127)
    return sketches


def _blur(side: int) -> np.ndarray:
    """Return weights [side, pixels]. Cells overlap, so that an object's every move shows."""
    places = (np.arange(_REDUCED_SIDE) + 0.5) / _REDUCED_SIDE * side - 0.5
    weights = np.maximum(1 - np.abs(places - np.arange(side)[:, None]), 0)
    return weights / weights.sum(1, keepdims=True)


def turned(planes: np.ndarray, turn: int) -> np.ndarray:
    """Return [..., side, side] in one of its 8 mirrored and rotated forms. The first is itself."""
    planes = planes.swapaxes(-1, -2) if turn & 4 else planes
    return planes[..., :: -1 if turn & 2 else 1, :: -1 if turn & 1 else 1]
