"""One run of `predict`: read, detect, record and draw, each stage overlapping the others."""

import gc
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tqdm import tqdm

from swin_det.data.media.drawn import DrawnFiles, save_drawn
from swin_det.data.media.files import Media
from swin_det.data.media.images import ImageError, read_header
from swin_det.data.values import Id
from swin_det.errors import GraphError, InputError, RunError
from swin_det.inference.base import batched
from swin_det.inference.detections import Detections, annotations_of
from swin_det.inference.overlap import Threads, in_order, read_ahead
from swin_det.inference.pixels import PixelReader
from swin_det.inference.saving import LabelSets
from swin_det.log import logger
from swin_det.reporting.detection_files import result_record
from swin_det.reporting.results_file import ResultsFile

if TYPE_CHECKING:
    from swin_det.data.media.frames import Frame


class _Picture(NamedTuple):
    """An image or a frame, on its way through the stages."""

    item: Media
    pixels: np.ndarray
    frame: "Frame | None" = None


class _Answers(NamedTuple):
    pictures: list[_Picture]
    found: list[Detections | str]  # or why the picture failed
    started: float
    ended: float


_Found = tuple[_Picture, Detections]


@dataclass
class Job:
    """Holds a few batches at a time. A file that fails is named, and the others go on.

    Threads only compute. All that is counted, named or listed is so in the caller's, in order.
    """

    reader: PixelReader
    detect: Callable[[Iterable[np.ndarray]], Iterator[Detections]]
    batch_size: int
    threads: Threads
    out: Path
    results: ResultsFile
    sets: LabelSets
    bar: tqdm
    image_ids: dict[str, Id]
    category_ids: Sequence[Id]
    skipped: int = 0
    model_seconds: float = 0
    counts: Counter[str] = field(default_factory=Counter)
    unwritten: list[Path] = field(default_factory=list)
    drawn: DrawnFiles = field(default_factory=DrawnFiles)
    _model_busy_until: float = 0

    def images(self, items: Iterable[Media]) -> None:
        with closing(self._recorded(self._readable(items))) as recorded:
            placed = ((*each, self._place_for(each[0].item)) for each in recorded)
            for failure in in_order(_save_drawn, placed, self.threads.files, _bytes_of_first):
                if failure:
                    self._note_unwritten(*failure)

    def videos(self, items: Iterable[Media]) -> None:
        self.bar.total = None  # a container's count of frames is an estimate
        for item in items:
            with closing(self._recorded(self._readable_frames(item))) as recorded:
                if (first := next(recorded, None)) is not None:
                    self._write_video(chain([first], recorded), self._place_for(item))
                for _ in recorded:  # the results go on where the drawn copy could not
                    pass

    def _write_video(self, recorded: Iterator[_Found], target: Path) -> None:
        from swin_det.data.media.video import writing_video

        failures: list[Exception] = []  # of the results, which are no fault of the drawn copy

        def sources() -> Iterator[_Found]:
            try:
                for each in recorded:  # noqa: UP028 (`yield from` would close it)
                    yield each
            except (InputError, RunError) as error:
                failures.append(error)

        frames = in_order(_drawn_frame, sources(), self.threads.files, _bytes_of_first)
        try:
            with closing(frames), writing_video(target) as video:
                one_thread = min(self.threads.files, 1)
                for _ in in_order(video.write, frames, one_thread, lambda f: f.pixels.nbytes):
                    pass
        except (InputError, RunError) as error:
            self._note_unwritten(target, str(error))
        if failures:
            raise failures[0]

    def _readable(self, items: Iterable[Media]) -> Iterator[_Picture]:
        for picture in in_order(self._read, items, self.threads.files, _bytes_in_file):
            if isinstance(picture, str):
                self._skip(picture)
            else:
                yield picture

    def _read(self, item: Media) -> _Picture | str:
        try:
            return _Picture(item, self.reader.read(item.path))
        except ImageError as error:
            return f"Skipped {str(item.path)!r}: {error.reason}."

    def _readable_frames(self, item: Media) -> Iterator[_Picture]:
        from swin_det.data.media.frames import read_frames

        try:
            for frame in read_ahead(read_frames(item.path), self.threads.files):
                yield _Picture(item, frame.pixels, frame)
        except InputError as error:
            self._skip(str(error))

    def _recorded(self, pictures: Iterable[_Picture]) -> Generator[_Found, None, None]:
        """Yield each picture with its objects, once they are in the results."""
        batches = batched(pictures, self.batch_size)
        with closing(in_order(self._answer, batches, self.threads.model, _bytes_in_batch)) as all_:
            for answers in all_:
                self._count_time(answers)
                for picture, found in zip(answers.pictures, answers.found, strict=True):
                    path = repr(str(picture.item.path))
                    if isinstance(found, Detections):
                        self._record(picture, found)
                        yield picture, found
                    elif picture.frame is None:
                        self._skip(f"Skipped {path}: {found}")
                    else:
                        self._skip(f"Skipped the rest of {path}: {found}")
                        return

    def _answer(self, pictures: list[_Picture]) -> _Answers:
        started = perf_counter()
        found = self._find([picture.pixels for picture in pictures])
        return _Answers(pictures, found, started, perf_counter())

    def _find(self, images: list[np.ndarray]) -> list[Detections | str]:
        """If a batch fails, try its images one by one."""
        try:
            return list(self.detect(images))
        except GraphError:
            raise
        except (InputError, RunError) as error:
            cause = str(error)
        gc.collect()  # only here, past `except`, does the error let go of the failed pass's tensors
        if len(images) == 1:
            return [cause]
        return [self._find([image])[0] for image in images]

    def _count_time(self, answers: _Answers) -> None:
        """Time in which several threads were at work counts once."""
        self.model_seconds += max(answers.ended - max(answers.started, self._model_busy_until), 0)
        self._model_busy_until = max(answers.ended, self._model_busy_until)

    def _record(self, picture: _Picture, found: Detections) -> None:
        item = picture.item
        image_id = self.image_ids.get(item.name, self.results.images + 1)
        number = picture.frame and picture.frame.number
        saved_as = self.sets.add(item, number, picture.pixels, found)
        names = dict(file_name=item.name, frame=number, saved_as=saved_as)
        objects = annotations_of(found, image_id, self.category_ids)
        for each in objects:
            each.bbox = [round(side, 3) for side in each.bbox]
        pairs = zip(objects, found.class_names, strict=True)
        self.results.add([result_record(each, **names, category_name=name) for each, name in pairs])
        self.counts.update(found.class_names)
        self.bar.update()

    def _place_for(self, item: Media) -> Path:
        return self.drawn.place_for(self.out / item.drawn_name)

    def _note_unwritten(self, target: Path, cause: str) -> None:
        self.unwritten.append(target)
        logger.warning(cause)

    def _skip(self, message: str) -> None:
        self.skipped += 1
        self.bar.update()
        logger.warning(message)


def _save_drawn(placed: tuple[_Picture, Detections, Path]) -> tuple[Path, str] | None:
    """Return the file and the cause, if it could not be written."""
    picture, found, target = placed
    drawn = found.draw(picture.pixels)
    try:
        save_drawn(drawn, target)
    except (InputError, RunError) as error:
        return target, str(error)
    return None


def _drawn_frame(recorded: _Found) -> "Frame":
    picture, found = recorded
    assert picture.frame is not None
    return picture.frame._replace(pixels=np.asarray(found.draw(picture.pixels)))


def _bytes_in_file(item: Media) -> int:
    with suppress(ImageError):  # reading it will tell
        width, height = read_header(item.path, extra_bands=True).stored
        return 3 * width * height
    return 0


def _bytes_in_batch(pictures: list[_Picture]) -> int:
    return sum(picture.pixels.nbytes for picture in pictures)


def _bytes_of_first(parts: tuple[Any, ...]) -> int:
    return parts[0].pixels.nbytes
