"""Find the images and videos that a user names."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from swin_det.data.media.paths import walk_files
from swin_det.errors import InputError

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
_VIDEOS = ".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .wmv".split()  # noqa: SIM905
_KEPT_SUFFIXES = (".jpg", ".jpeg", ".png", ".mp4")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEOS


class Media(NamedTuple):
    path: Path
    name: str  # its path below the folder that all the inputs share, so no two are alike

    @property
    def is_video(self) -> bool:
        return is_video(self.path)

    @property
    def drawn_name(self) -> str:
        if self.path.suffix.lower() in _KEPT_SUFFIXES:
            return self.name
        return self.name + (".mp4" if self.is_video else ".jpg")


def find_media(inputs: Sequence[str | Path], out: Path | None = None) -> list[Media]:
    """In order. Folders are searched to any depth, except `out`."""
    given = [Path(os.path.abspath(Path(path).expanduser())) for path in inputs]  # noqa: PTH100 (resolving links would rename them)
    files: dict[Path, None] = {}
    for path in given:
        if not path.exists():
            raise InputError(f"There is no file or folder {path}.")
        skipped = out.resolve() if out and path.resolve() in out.resolve().parents else None
        found = [
            Path(folder, name)
            for folder, names in walk_files(path)
            if not (skipped and Path(folder).resolve().is_relative_to(skipped))
            for name in names
            if Path(name).suffix.lower() in (*IMAGE_SUFFIXES, *_VIDEOS)
        ]
        if path.is_dir() and not found:
            raise InputError(f"{path} has no images or videos, such as .jpg, .png or .mp4 files.")
        files.update(dict.fromkeys(found or [path]))
    root = os.path.commonpath([path if path.is_dir() else path.parent for path in given])
    media = [Media(file, file.relative_to(root).as_posix()) for file in files]
    if out is not None:
        _refuse_overwriting(media, out)
    return media


def _refuse_overwriting(media: list[Media], out: Path) -> None:
    taken = {item.path.resolve() for item in media}
    for item in media:
        if (target := (out / item.drawn_name).resolve()) in taken:
            raise InputError(f"Drawing {item.path} would overwrite {target}. Choose another --out.")
        taken.add(target)
