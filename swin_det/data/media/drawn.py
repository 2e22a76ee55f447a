"""Drawn copies of images and videos. Each carries a mark, and only a marked file is overwritten."""

import os
from itertools import chain, count
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from swin_det.files import replacing

MARK = "Drawn by swin-det"
_MARKED_BYTES = 4096  # at a picture's start, or at a video's end
_JPEG_QUALITY, _MAX_JPEG_SIDE = 90, 65500


class DrawnFiles:
    """Chooses where one command's drawn copies go."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self.spared: list[Path] = []  # the files that were in the way

    def place_for(self, wanted: Path) -> Path:
        """Return `wanted`, unless another file is there: then a name with `_drawn` in it."""
        endings = chain(["", "_drawn"], (f"_drawn_{number}" for number in count(2)))
        places = (wanted.with_stem(wanted.stem + ending) for ending in endings)
        place = next(p for p in places if str(p).casefold() not in self._taken and _is_free(p))
        if not _is_free(wanted):
            self.spared.append(wanted)
        self._taken.add(str(place).casefold())
        return place

    def describe_spared(self) -> str:
        return (
            f"{len(self.spared)} files, such as {self.spared[0]}, were there before and are left "
            "as they are. The drawn copies of those names have _drawn added."
        )


def _is_free(path: Path) -> bool:
    return not os.path.lexists(path) or is_drawn(path)


def is_drawn(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(_MARKED_BYTES)
            file.seek(max(file.seek(0, os.SEEK_END) - _MARKED_BYTES, 0))
            return MARK.encode() in start + file.read(_MARKED_BYTES)
    except OSError:
        return False


def save_drawn(picture: Image.Image, path: Path) -> None:
    """Save a PNG or a JPEG, as the suffix says."""
    with replacing(path, is_durable=False) as file:
        if path.suffix.lower() == ".png":
            (text := PngInfo()).add_text("Comment", MARK)
            picture.save(file, "PNG", pnginfo=text)
        else:
            picture.thumbnail((_MAX_JPEG_SIDE, _MAX_JPEG_SIDE))
            picture.save(file, "JPEG", quality=_JPEG_QUALITY, comment=MARK)
