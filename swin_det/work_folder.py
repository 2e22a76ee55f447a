"""The files that commands leave: their names, their lock, and the keeping of earlier ones."""

import filecmp
import json
import mmap
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import chain, count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from swin_det.errors import InputError
from swin_det.files import replacing, writing_to
from swin_det.log import logger

LAST, BEST, LAST_POINTER, EPOCHS = "last.pth", "best.pth", "last_checkpoint", "results.csv"
METRICS, SCORES, REPORT, PICTURES = "metrics.json", "scores.json", "report.html", "report"
DETECTIONS, MISTAKES, SUBMISSION = "detections.json", "mistakes.csv", "detections_{}_results.json"
BATCHES, SPLIT = f"{PICTURES}/batches.png", "split.json"
# What `predict` found, and beside it the minimum score and the images that its model has seen
PREDICTIONS, ORIGIN = "results.json", ".results.origin"
EXTRA_CHECKPOINTS = ("epoch_*.pth", "iter_*.pth", "best_*.pth")  # as mmengine's hook names them

TEST, _STAGING = "test", ".results"
_RESULTS = (
    METRICS,
    SCORES,
    REPORT,
    DETECTIONS,
    MISTAKES,
    SUBMISSION.format("*"),
    f"{PICTURES}/*.png",
)
_RESULTS_OF_TEST = tuple(f"{TEST}/{pattern}" for pattern in _RESULTS)


@dataclass(frozen=True)
class WorkFolder:
    """A folder whose results all describe one set of weights. Earlier ones move to `before_…`."""

    path: Path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @classmethod
    def default_for_test(cls, weights: str | Path, root: Path) -> "WorkFolder":
        """Return a folder that no other checkpoint shares, such as `test/run_best_3f9c2e`."""
        path = Path(weights).expanduser()
        path = path.resolve() if path.is_file() else path  # else it is a name or an address
        name = f"{path.parent.name[:30]}_{path.stem[:50]}".lstrip("_.")
        return cls(root / TEST / f"{name}_{sha256(bytes(path)).hexdigest()[:6]}")

    @property
    def checkpoint(self) -> Path | None:
        """The weights that a training run's results describe."""
        return next((self / name for name in (BEST, LAST) if (self / name).is_file()), None)

    @property
    def test_folder(self) -> "WorkFolder":
        """Where `test` writes, so that a training run keeps its own results."""
        return WorkFolder(self / TEST) if self.checkpoint else self

    def free_path(self, name: str) -> Path:
        """Return the path for `name`, with a number after it if that is taken."""
        return _first_free(chain([self / name], (self / f"{name}_{n}" for n in count(2))))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out, and remove what a killed one left half written."""
        with _holding(self / ".lock", self.path):
            with writing_to(self.path):
                for file in self._files([f"{LAST}*.partial", f"{BEST}*.partial"]):
                    file.unlink()
            yield

    def set_run_aside(self, other_files: Iterable[str] = ()) -> None:
        """Make room for a new training run. `other_files` are patterns of more that it writes."""
        run = (LAST, BEST, LAST_POINTER, EPOCHS, *_RESULTS, *_RESULTS_OF_TEST, *other_files)
        self._set_aside(run, "This is a new run; the earlier one's files")

    def set_results_aside(self, with_test: bool = False) -> None:
        """Make room for other results. A run's own `metrics.json` simply follows its `best.pth`."""
        patterns = list(_RESULTS_OF_TEST) if with_test else []
        if self._files([SCORES, REPORT, DETECTIONS] + ([] if self.checkpoint else [METRICS])):
            patterns += _RESULTS
        self._set_aside(patterns, "The earlier results")

    @contextmanager
    def new_results(self) -> Iterator[Path]:
        """Yield a folder to write results in. They take their places once all are complete."""
        staging = self / _STAGING
        try:
            with writing_to(self.path):
                shutil.rmtree(staging, ignore_errors=True)
                staging.mkdir(parents=True)
                yield staging
                if not self._has_results_in(staging):
                    self.set_results_aside()
                    for file in WorkFolder(staging)._files(reversed(_RESULTS)):
                        _move(file, self.path / file.relative_to(staging))
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _has_results_in(self, staging: Path) -> bool:
        """Return whether these very results are here, as when a finished run is resumed."""
        names = [METRICS, SCORES, DETECTIONS]
        is_same = filecmp.cmpfiles(self.path, staging, names, shallow=False)[0] == names
        return is_same and (self / REPORT).exists()

    def _files(self, patterns: Iterable[str]) -> list[Path]:
        found = (file for pattern in patterns for file in self.path.glob(pattern))
        return [file for file in dict.fromkeys(found) if file.is_file()]

    def _set_aside(self, patterns: Iterable[str], what: str) -> None:
        if files := self._files(patterns):
            earlier = self.free_path(time.strftime("before_%Y%m%d_%H%M%S"))
            with writing_to(self.path):
                for file in files:
                    _move(file, earlier / file.relative_to(self.path))
            logger.warning(f"{what} are now in {earlier}.")


@contextmanager
def _holding(lock_file: Path, guarded: Path) -> Iterator[None]:
    """Hold a lock. The system frees it when its process ends, even by SIGKILL."""
    lock = FileLock(lock_file, timeout=0)
    with writing_to(guarded):
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout as error:
            raise InputError(
                f"Another run is using {guarded}. Wait for it, or choose another path."
            ) from error
    try:
        yield
    finally:
        with suppress(OSError):  # before the release, so that it is never the next run's
            lock_file.unlink()
        lock.release()


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield where to write a file that then becomes `path`. An earlier one is renamed, and a second
    command that wants the same path meanwhile is refused."""
    staged = path.with_name(f".{path.name}")
    with _holding(path.with_name(f".{path.name}.lock"), path):
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder. Choose another path.")
        try:
            yield staged
            with writing_to(path):
                with staged.open("r+b") as file:
                    os.fsync(file.fileno())
                if not (path.exists() and filecmp.cmp(path, staged, shallow=False)):
                    rename_earlier(path)
                    staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)


def rename_earlier(path: Path) -> None:
    """Rename what is there, if anything, and say so."""
    if path.exists():
        logger.info(f"The earlier {path.name} is now {path.rename(_numbered(path, 'before'))}.")


def keep_unfinished(unfinished: Path, target: Path) -> None:
    """Give what should have become `target` a visible name beside it, and say so."""
    kept = unfinished.rename(_numbered(target, "unfinished"))
    logger.info(f"What was written of {target.name} is in {kept}.")


def write_metrics(metrics: Mapping[str, Any], folder: Path) -> None:
    with replacing(folder / METRICS) as file:
        file.write(json.dumps(metrics, indent=2).encode() + b"\n")


def weights_digest(source: str | Path) -> str | None:
    """Return the SHA-256 of a file of weights, or None for a name or an address."""
    path = Path(source).expanduser()
    if not (path.is_file() and path.stat().st_size):
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return sha256(contents).hexdigest()


def _move(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    file.replace(target)


def _numbered(path: Path, word: str) -> Path:
    return _first_free(path.with_stem(f"{path.stem}_{word}_{number}") for number in count(1))


def _first_free(paths: Iterable[Path]) -> Path:
    return next(path for path in paths if not os.path.lexists(path))
