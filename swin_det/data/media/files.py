"""Find the images and videos that a user names."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from swin_det.data.media.drawn import is_drawn
from swin_det.data.media.images import ImageError, read_header
from swin_det.data.media.paths import walk_files
from swin_det.errors import InputError, some_of
from swin_det.log import logger

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".tif",
    ".tiff",
    ".bmp",
    ".webp",
    ".gif",
    ".ppm",
    ".pgm",
    ".jp2",
    ".avif",
    ".heic",
    ".heif",
)
_MAY_BE_ANIMATED = (".gif", ".png", ".webp", ".avif")
_VIDEO_SUFFIXES = ".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .wmv .flv .m2ts".split()  # noqa: SIM905
_KEPT_SUFFIXES = (".jpg", ".jpeg", ".png")
_SNIFFED_BYTES = 1024


def kind_of(path: Path) -> Literal["image", "video"] | None:
    """Return what a file holds. An animation is a video. One that is named as an image or a video
    counts as such even if it is damaged, so that it is reported."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES and suffix not in _MAY_BE_ANIMATED:
        return "image"
    if suffix not in IMAGE_SUFFIXES:
        if suffix in _VIDEO_SUFFIXES:
            return "video"
        if not _is_binary(path):  # text may be a playlist, which names other files
            return None
    with suppress(ImageError):
        return "video" if read_header(path, extra_bands=True).is_animated else "image"
    if suffix in IMAGE_SUFFIXES:
        return "image"
    from swin_det.data.media.frames import holds_video  # PyAV is slow to import

    return "video" if holds_video(path) else None


def _is_binary(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return bool(re.search(rb"[\0-\x08\x0e-\x1a]|^YUV4MPEG", file.read(_SNIFFED_BYTES)))
    except (OSError, ValueError):
        return False


class Media(NamedTuple):
    path: Path
    name: str  # its path below the folder that all the inputs share, so no two are alike
    is_video: bool = False

    @property
    def drawn_name(self) -> str:
        if self.path.suffix.lower() in ((".mp4",) if self.is_video else _KEPT_SUFFIXES):
            return self.name
        return self.name + (".mp4" if self.is_video else ".jpg")


def find_media(inputs: Sequence[str | Path], out: Path | None = None) -> list[Media]:
    """In order. Folders are searched to any depth, except `out`. Drawn copies are passed over."""
    given = [Path(os.path.abspath(Path(path).expanduser())) for path in inputs]  # noqa: PTH100 (resolving links would rename them)
    kinds: dict[Path, str | None] = {}
    for path in given:
        if not path.exists():
            raise InputError(f"There is no file or folder {path}.")
        if path.is_dir():
            kinds |= _media_below(path, out)
        elif is_drawn(path):
            raise InputError(f"{path} is a copy that swin-det drew on. Give the original.")
        else:
            kinds[path] = kind_of(path)
    root = os.path.commonpath([path if path.is_dir() else path.parent for path in given])
    media = [Media(f, f.relative_to(root).as_posix(), kind == "video") for f, kind in kinds.items()]
    if out is not None:
        _refuse_overwriting(media, out)
    return media


def _media_below(root: Path, out: Path | None) -> dict[Path, str | None]:
    skipped = out.resolve() if out and root.resolve() in out.resolve().parents else None
    kinds: dict[Path, str | None] = {
        Path(folder, name): kind_of(Path(folder, name))
        for folder, names in walk_files(root)
        if not (skipped and Path(folder).resolve().is_relative_to(skipped))
        for name in names
    }
    passed_over = {
        "neither images nor videos": [file for file, kind in kinds.items() if kind is None],
        "copies that swin-det drew on": [
            file for file, kind in kinds.items() if kind and is_drawn(file)
        ],
    }
    for what, files in passed_over.items():
        if files:
            names = some_of((file.relative_to(root) for file in files), 3)
            logger.info(f"{len(files)} files in {root} are {what}, and are passed over: {names}.")
        for file in files:
            del kinds[file]
    if not kinds:
        raise InputError(f"{root} has no images or videos, such as .jpg, .png or .mp4 files.")
    return kinds


def _refuse_overwriting(media: list[Media], out: Path) -> None:
    taken = {item.path.resolve() for item in media}
    for item in media:
        if (target := (out / item.drawn_name).resolve()) in taken:
            raise InputError(f"Drawing {item.path} would overwrite {target}. Choose another --out.")
        taken.add(target)
