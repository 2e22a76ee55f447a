"""`predict --save`: data sets of the images and what was found in them."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from swin_det.data.geometry.objects import Annotation
from swin_det.data.geometry.outlines import polygons_of
from swin_det.data.labels.formats.folders import stem_of
from swin_det.data.media.files import Media
from swin_det.data.media.images import read_header
from swin_det.data.values import Id
from swin_det.errors import InputError
from swin_det.files import set_aside, writing_to
from swin_det.inference.label_writers import WRITERS, Labelled, Writer
from swin_det.predictor.detections import Detections, rows_of
from swin_det.predictor.pixels import for_drawing

_READ_BY_ALL = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff")
_MAX_NAME_BYTES = 200


def check_formats(formats: Sequence[str], media: Sequence[Media]) -> None:
    if unknown := [name for name in formats if name not in WRITERS]:
        raise InputError(f"--save takes {', '.join(WRITERS)}, not {unknown[0]!r}.")
    folders = {WRITERS[name].NAME for name in formats}
    if clashing := folders & {item.name.split("/")[0].lower() for item in media}:
        raise InputError(
            f"The drawn copies of the folder {min(clashing)!r} would land among the saved labels. "
            "Give that folder as the only input, or rename it."
        )


class LabelSets:
    def __init__(self, writers: list[Writer]) -> None:
        self._writers, self._stems = writers, set[str]()
        self._folders = [each.path / each.IMAGES for each in writers if each.IMAGES]
        self.images = 0

    def add(self, item: Media, frame: int | None, pixels: np.ndarray, found: Detections) -> None:
        if not self._writers:
            return
        with writing_to(self._writers[0].path.parent):
            name = self._copy(item, frame, pixels) if self._folders else item.name
            objects = _objects(found, with_polygons=bool(self._folders))
            for writer in self._writers:
                writer.add(Labelled(name, item.name, frame, *found.size[::-1], objects))
        self.images += 1

    def _copy(self, item: Media, frame: int | None, pixels: np.ndarray) -> str:
        """Tools differ on EXIF and on rarer formats, so such images are saved upright and anew."""
        suffix, header = item.path.suffix, None if item.is_video else read_header(item.path, True)
        is_plain = header is not None and not header.is_rotated and suffix.lower() in _READ_BY_ALL
        is_copied = is_plain or (header is not None and header.has_high_bit_depth)
        suffix = suffix.lower() if is_copied else ".jpg"
        name = self._free_stem(item, frame) + suffix
        for folder in self._folders:
            folder.mkdir(parents=True, exist_ok=True)
            if is_copied:
                shutil.copyfile(item.path, folder / name)
            else:
                Image.fromarray(for_drawing(pixels)).save(folder / name, quality=95, subsampling=0)
        return name

    def _free_stem(self, item: Media, frame: int | None) -> str:
        """All lie in one folder, and each has a label file of its own name."""
        stem = Path(item.name.replace("/", "_").replace("\\", "_")).stem
        stem = stem.encode(errors="replace")[-_MAX_NAME_BYTES:].decode(errors="ignore").lstrip(".")
        stem += f"_{frame:06}" if frame is not None else ""
        stems = chain([stem], (f"{stem}_{number}" for number in count(2)))
        stem = next(each for each in stems if each and stem_of(f"{each}.jpg") not in self._stems)
        self._stems.add(stem_of(f"{stem}.jpg"))
        return stem


def _objects(found: Detections, with_polygons: bool) -> list[Annotation]:
    """Return them as labels, with the model's label for a category, and 0 for the image."""
    objects = []
    for (left, top, right, bottom), score, label, mask in rows_of(found):
        sides = (left, top, float(right) - float(left), float(bottom) - float(top))
        item = Annotation(
            0, label, [round(float(side), 2) for side in sides], score=round(score, 5)
        )
        if mask is not None:
            polygons = polygons_of(mask) if with_polygons else []
            item.segmentation = [polygon.ravel().tolist() for polygon in polygons]
            item.area = int(mask.pixels.sum())
        objects.append(item)
    return objects


@contextmanager
def saving_labels(
    out: Path, formats: Sequence[str], classes: Sequence[str], category_ids: Sequence[Id]
) -> Iterator[LabelSets]:
    """They appear at the end, however the run ends. Earlier ones may hold a person's corrections,
    or be this run's input, so they stay until then, and are only renamed."""
    kinds = [WRITERS[name] for name in dict.fromkeys(formats)]
    with TemporaryDirectory(prefix=".saving_", dir=out) as staging:
        writers = [kind(Path(staging, kind.NAME), classes, category_ids) for kind in kinds]
        sets = LabelSets(writers)
        try:
            yield sets
        finally:
            if sets.images:
                for writer in writers:
                    with writing_to(target := out / writer.NAME):
                        writer.finish()
                        set_aside(target)
                        writer.path.rename(target)
