"""The images in whatever `predict_each` is given, one at a time."""

import os
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from swin_det.data.media.files import find_media, kind_of
from swin_det.errors import InputError
from swin_det.inference.pixels import ImageLike, PixelReader, is_one_image


class Photo(NamedTuple):
    pixels: np.ndarray  # see `PixelReader.read`
    path: Path | None = None
    frame: int | None = None


def holds_many(source: object) -> bool:
    """Whether it is the path of a folder or a video."""
    path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
    return path is not None and (os.path.isdir(path) or kind_of(path) == "video")  # noqa: PTH112 (Path.is_dir raises on a name that is too long)


def read_each(
    sources: "ImageLike | Iterable[ImageLike]", reader: PixelReader, bgr: bool
) -> Iterator[Photo]:
    if not (is_one_image(sources) or isinstance(sources, Iterable)):
        raise InputError(f"Give an image, a folder, a video or a list of them, not {sources!r}.")
    each: Any = [sources] if is_one_image(sources) else sources
    for source in each:
        if not isinstance(source, str | PathLike):
            yield Photo(reader.read(source, bgr))
        elif not holds_many(source):
            yield Photo(reader.read(source), Path(source))
        else:
            for item in find_media([Path(source)]):
                yield from _in_file(item.path, item.is_video, reader)


def _in_file(path: Path, is_video: bool, reader: PixelReader) -> Iterator[Photo]:
    if is_video:
        from swin_det.data.media.frames import read_frames  # PyAV is slow to import

        for frame in read_frames(path):
            yield Photo(reader.read(frame.pixels), path, frame.number)
    else:
        yield Photo(reader.read(path), path)
