"""Write checkpoints that `torch.load(path, weights_only=True)` opens. See docs/checkpoints.md."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import numpy as np
import torch

from swin_det.errors import InputError, RunError

FORMAT_KEY = "format_version"
FORMAT_VERSION = 1
_WRONG_PLACE = (PermissionError, FileNotFoundError, IsADirectoryError, NotADirectoryError)


def write_checkpoint(contents: Mapping[str, Any], path: Path) -> None:
    with replacing(path) as file:
        torch.save({FORMAT_KEY: FORMAT_VERSION, **plain(contents)}, file)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    except (OSError, RuntimeError) as error:
        # torch's writer answers a failed write with an error of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise (InputError if isinstance(cause, _WRONG_PLACE) else RunError)(
            f"Cannot write {path}: {cause.strerror or cause}. Any earlier file of that name is "
            "whole. Free some space, or choose another folder."
        ) from error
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


def plain(value: Any) -> Any:
    """The same data in CPU tensors and built-in types alone."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(plain(item) for item in value)
    if isinstance(value, list | range):
        return [plain(item) for item in value]
    if isinstance(value, PurePath):
        return str(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    # A config may hold a class or function as a `type`; registries take its dotted name too.
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}: {value!r}")
