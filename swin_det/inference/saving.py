"""`predict --save`: data sets of the images and what was found in them."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
from PIL import Image

from swin_det.data.geometry.objects import Annotation
from swin_det.data.geometry.outlines import polygons_of
from swin_det.data.labels.formats.folders import stem_of
from swin_det.data.media.files import Media
from swin_det.data.media.images import read_header
from swin_det.data.values import Id
from swin_det.errors import InputError, RunError
from swin_det.files import writing_to
from swin_det.inference.detections import Detections, rows_of
from swin_det.inference.pixels import for_drawing
from swin_det.reporting.label_writers import WRITERS, Labelled, Writer
from swin_det.work_folder import keep_unfinished, rename_earlier

_READ_BY_ALL = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff")
_MAX_NAME_BYTES = 200
_STAGING = ".saving_"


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
    """A set that cannot take an image goes on without it, and the others are not affected."""

    def __init__(self, writers: list[Writer], out: Path) -> None:
        self._writers, self._out, self._stems = writers, out, set[str]()
        self._copies_images = any(writer.IMAGES for writer in writers)
        self._counts: Counter[str] = Counter()
        self.failures: list[str] = []

    def add(
        self, item: Media, frame: int | None, pixels: np.ndarray, found: Detections
    ) -> str | None:
        """Add an image to each set. Return the name of its copies, if any set keeps those."""
        if not self._writers:
            return None
        is_copied = self._copies_images and _can_be_copied(item)
        name = item.name
        if self._copies_images:
            name = self._free_stem(item, frame) + (
                item.path.suffix.lower() if is_copied else ".jpg"
            )
        objects = _objects(found, with_polygons=self._copies_images)
        for writer in self._writers:
            copy = writer.path / writer.IMAGES / name if writer.IMAGES else None
            try:
                with writing_to(self._out / writer.NAME):
                    if copy is not None:
                        _save_image(item.path if is_copied else pixels, copy)
                    writer.add(Labelled(name, item.name, frame, *found.size[::-1], objects))
                self._counts[writer.NAME] += 1
            except (InputError, RunError) as error:
                self.failures.append(f"{item.name} is not among the saved labels. {error}")
                if copy is not None:
                    with suppress(OSError):  # with no labels, it would be background
                        copy.unlink()
        return name if self._copies_images else None

    def finish(self) -> None:
        """Move each set to its place. One that cannot be completed is kept under another name."""
        for writer in self._writers:
            target = self._out / writer.NAME
            if not self._counts[writer.NAME]:
                shutil.rmtree(writer.path, ignore_errors=True)
                continue
            try:
                with writing_to(target):
                    writer.finish()
                    rename_earlier(target)
                    writer.path.rename(target)
            except (InputError, RunError) as error:
                self.failures.append(str(error))

    def _free_stem(self, item: Media, frame: int | None) -> str:
        """All lie in one folder, and each has a label file of its own name."""
        stem = Path(item.name.replace("/", "_").replace("\\", "_")).stem
        stem = stem.encode(errors="replace")[-_MAX_NAME_BYTES:].decode(errors="ignore").lstrip(".")
        stem += f"_{frame:06}" if frame is not None else ""
        stems = chain([stem], (f"{stem}_{number}" for number in count(2)))
        stem = next(each for each in stems if each and stem_of(f"{each}.jpg") not in self._stems)
        self._stems.add(stem_of(f"{stem}.jpg"))
        return stem


def _can_be_copied(item: Media) -> bool:
    """Tools differ on EXIF and on rarer formats, so such images are saved upright and anew."""
    if item.is_video:
        return False
    header = read_header(item.path, extra_bands=True)
    is_plain = not header.is_rotated and item.path.suffix.lower() in _READ_BY_ALL
    return is_plain or header.has_high_bit_depth


def _save_image(image: Path | np.ndarray, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(image, Path):
        shutil.copyfile(image, target)
    else:
        Image.fromarray(for_drawing(image)).save(target, quality=95, subsampling=0)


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
    with writing_to(out):
        for stale in out.glob(f"{_STAGING}*"):  # of a run that was killed
            _clear(stale)
        staging = Path(mkdtemp(prefix=_STAGING, dir=out))
    sets = LabelSets([kind(staging / kind.NAME, classes, category_ids) for kind in kinds], out)
    try:
        yield sets
    finally:
        sets.finish()
        _clear(staging)


def _clear(staging: Path) -> None:
    """Remove a staging folder and keep its sets. What cannot be moved waits for a later run."""
    with suppress(OSError):
        for unfinished in sorted(staging.iterdir()):
            keep_unfinished(unfinished, staging.parent / unfinished.name)
        staging.rmdir()
