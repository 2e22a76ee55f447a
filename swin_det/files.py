"""Write files so that a failure is named and loses nothing."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from swin_det.errors import InputError, RunError, tell

_BAD_PATH = ("EACCES", "EPERM", "EROFS", "ENOENT", "EEXIST", "EISDIR", "ENOTDIR", "ENAMETOOLONG")


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Report an error of the file system under the name of this file or folder."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch's writer answers a failed write with an error of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(error, RunError) or not isinstance(cause, OSError):
            raise
        failure = f"Cannot write {path}: {cause.strerror or cause}."
        if errno.errorcode.get(cause.errno or 0) in _BAD_PATH:
            raise InputError(f"{failure} Choose another path.") from error
        raise RunError(f"{failure} Free some space, or choose another folder.") from error


@contextmanager
def replacing(path: Path, is_durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete and, if `is_durable`,
    on disk."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                if is_durable:
                    os.fsync(file.fileno())
            partial.replace(path)
            if is_durable:
                _sync_folder(path.parent)
    finally:
        with suppress(OSError):
            partial.unlink()


def set_aside(path: Path) -> None:
    """Rename what is there, if anything, and say so."""
    if path.exists():
        tell(f"The earlier {path.name} is now {path.rename(_free_name(path, 'before'))}.")


def keep_unfinished(unfinished: Path, target: Path) -> None:
    """Give what should have become `target` a visible name beside it, and say so."""
    kept = unfinished.rename(_free_name(target, "unfinished"))
    tell(f"What was written of {target.name} is in {kept}.")


def _free_name(path: Path, word: str) -> Path:
    names = (path.with_stem(f"{path.stem}_{word}_{number}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _sync_folder(folder: Path) -> None:
    """Makes the new name outlast a power cut. Windows and some network drives cannot."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def exclusive_use(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process ends, even by SIGKILL."""
    lock = FileLock(folder / ".lock", timeout=0)
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout as error:
            raise InputError(
                f"Another run is using the folder {folder}. Wait for it, or choose another folder."
            ) from error
    try:
        yield
    finally:
        with suppress(OSError):  # before the release, so that it is never the next run's
            Path(lock.lock_file).unlink()
        lock.release()
