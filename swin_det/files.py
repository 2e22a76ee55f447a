"""Write files so that a failure is named and loses nothing."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from swin_det.errors import InputError, RunError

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
    partial = path.with_name(f"{path.name[:50]}.{uuid4().hex[:8]}.partial")  # each writer's own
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


def _sync_folder(folder: Path) -> None:
    """Makes the new name outlast a power cut. Windows and some network drives cannot."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
