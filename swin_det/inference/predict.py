"""Images, folders or videos, to drawn copies and a COCO `results.json`."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from swin_det.constants import DEFAULT_SCORE
from swin_det.data.geometry import tiles
from swin_det.data.media.bit_depth import RangeWarning
from swin_det.data.media.drawn import DrawnFiles, save_drawn
from swin_det.data.media.files import Media, find_media
from swin_det.data.media.images import ImageError
from swin_det.data.media.video import Frame, read_frames, writing_video
from swin_det.data.values import Id
from swin_det.engine.console import progress_bar
from swin_det.engine.signals import interrupting_on_sigterm
from swin_det.errors import InputError, RunError, printable, some_of, tell
from swin_det.files import exclusive_use
from swin_det.inference.detector import Detector, Score, load_saved
from swin_det.inference.known_ids import find_ids
from swin_det.inference.results import ResultsFile, writing_results
from swin_det.inference.saving import LabelSets, check_formats, saving_labels
from swin_det.predictor.base import LimitWarning, NotANumberWarning, Options, batched
from swin_det.predictor.detections import Detections
from swin_det.predictor.pixels import PixelReader


class Summary(NamedTuple):
    images: int  # frames too
    counts: dict[str, int]  # of objects, by class
    skipped: int  # files
    score: float
    seconds: float  # from the first image to the last
    model_seconds: float


def predict(
    checkpoint: str | Path,
    inputs: Sequence[str | Path],
    out: str | Path,
    *,
    score: Score = DEFAULT_SCORE,
    tile: int | None = None,
    batch_size: int | None = None,
    image_size: tuple[int, int] | None = None,
    device: str | None = None,
    config: str | Path | None = None,
    runtime: str | None = None,
    ids: str | Path | None = None,
    save: Sequence[str] = (),
    **selection: Any,
) -> Summary:
    """The arguments are the command's flags. `selection` goes to `Detector.predict_each`."""
    out = Path(out).expanduser()
    # A bad number is named before the model is loaded.
    Options(None if score == "auto" else score, nms_iou=selection.get("nms_iou"))
    if tile:
        tiles.check_side(tile)
    check_formats(save, media := find_media(inputs, out))
    labels, image_ids = find_ids(ids, media) if ids else (None, {})
    saved, chosen_device = load_saved(checkpoint, device, image_size, config, runtime)
    batch_size = batch_size or (4 if chosen_device.type == "cuda" else 1)
    tile = saved.tile if tile is None else tile
    options: Any = dict(score=score, tile=tile, batch_size=batch_size, **selection)
    detect: Callable[..., Iterator[Detections]] = partial(
        Detector(saved, chosen_device).predict_each, **options
    )
    list(detect([]))  # so that a bad option is one error, and not a warning for each image
    category_ids = labels.category_ids(saved.classes) if labels else saved.category_ids

    with (
        exclusive_use(out),
        interrupting_on_sigterm(),
        writing_results(out, category_ids) as results,
        saving_labels(out, save, saved.classes, category_ids) as sets,
        progress_bar(len(media), "image") as bar,
    ):
        at_once, start = 1 if tile else batch_size, perf_counter()
        job = _Job(saved.reader, detect, at_once, out, results, sets, bar, image_ids)
        for is_video, items in groupby(media, lambda item: item.is_video):
            (job.videos if is_video else job.images)(items)
        if not results.images:
            raise InputError("None of the inputs could be used.")
    if job.drawn.spared:
        tell(job.drawn.describe_spared())
    failures = sets.failures.copy()
    if job.unwritten:
        failures.insert(0, f"{some_of(job.unwritten)} could not be written.")
    if failures:
        listing = some_of(failure.rstrip(".") for failure in failures)
        raise RunError(f"The results are complete, but other files are not: {listing}.")
    used = (saved.threshold or 0) if score == "auto" else score
    counts, times = dict(job.counts.most_common()), (perf_counter() - start, job.model_seconds)
    return Summary(results.images, counts, job.skipped, used, *times)


@dataclass
class _Job:
    """Holds a batch at a time. A file that fails is named, and the others go on."""

    reader: PixelReader
    detect: Callable[[Iterable[np.ndarray]], Iterator[Detections]]
    batch_size: int
    out: Path
    results: ResultsFile
    sets: LabelSets
    bar: tqdm
    image_ids: dict[str, Id]
    skipped: int = 0
    model_seconds: float = 0
    counts: Counter[str] = field(default_factory=Counter)
    unwritten: list[Path] = field(default_factory=list)
    drawn: DrawnFiles = field(default_factory=DrawnFiles)
    _told: set[str] = field(default_factory=set)

    def images(self, items: Iterable[Media]) -> None:
        for batch in batched(self._readable(items), self.batch_size):
            self._draw_images(batch)

    def _draw_images(self, batch: list[tuple[Media, np.ndarray]]) -> None:
        try:
            found = self._find([pixels for _, pixels in batch])
        except (InputError, RunError) as error:
            if len(batch) == 1:
                return self._skip(f"Skipped {str(batch[0][0].path)!r}: {error}")
            for one in batch:
                self._draw_images([one])
            return None
        for (item, pixels), detections in zip(batch, found, strict=True):
            picture = self._record(item, pixels, detections)
            with self._writing(target := self.drawn.place_for(self.out / item.drawn_name)):
                save_drawn(picture, target)
        return None

    def videos(self, items: Iterable[Media]) -> None:
        self.bar.total = None  # a container's count of frames is an estimate
        for item in items:
            frames = self._drawn_frames(item)
            if (first := next(frames, None)) is not None:
                target = self.drawn.place_for(self.out / item.drawn_name)
                with self._writing(target), writing_video(target) as video:
                    for frame in chain([first], frames):
                        video.write(frame)
            for _ in frames:  # the results go on where the drawn copy could not
                pass

    def _drawn_frames(self, item: Media) -> Iterator[Frame]:
        try:
            for batch in batched(enumerate(self._readable_frames(item)), self.batch_size):
                found = self._find([frame.pixels for _, frame in batch])
                for (number, frame), detections in zip(batch, found, strict=True):
                    picture = self._record(item, frame.pixels, detections, frame=number)
                    yield frame._replace(pixels=np.asarray(picture))
        except (InputError, RunError) as error:
            self._skip(f"Skipped the rest of {str(item.path)!r}: {error}")

    def _readable(self, items: Iterable[Media]) -> Iterator[tuple[Media, np.ndarray]]:
        for item in items:
            try:
                with self._telling_warnings():
                    pixels = self.reader.read(item.path)
                yield item, pixels
            except ImageError as error:
                self._skip(f"Skipped {str(item.path)!r}: {error.reason}.")

    def _readable_frames(self, item: Media) -> Iterator[Frame]:
        try:
            yield from read_frames(item.path)
        except InputError as error:
            self._skip(str(error))

    def _find(self, images: list[np.ndarray]) -> list[Detections]:
        start = perf_counter()
        with self._telling_warnings():
            found = list(self.detect(images))
        self.model_seconds += perf_counter() - start
        return found

    @contextmanager
    def _telling_warnings(self) -> Iterator[None]:
        """Print the warnings that arise within, each only the first time."""
        with warnings.catch_warnings(record=True) as caught:
            for category in (LimitWarning, NotANumberWarning, RangeWarning):
                warnings.simplefilter("always", category)
            yield
        for message in {str(warning.message) for warning in caught} - self._told:
            self._told.add(message)
            self._warn(message)

    def _record(
        self, item: Media, pixels: np.ndarray, found: Detections, **more: int
    ) -> Image.Image:
        image_id = self.image_ids.get(item.name, self.results.images + 1)
        image = dict(image_id=image_id, file_name=item.name, **more)
        if name := self.sets.add(item, more.get("frame"), pixels, found):
            image["saved_as"] = name
        self.results.add(found, image)
        self.counts.update(found.class_names)
        self.bar.update()
        return found.draw(pixels)

    @contextmanager
    def _writing(self, target: Path) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError) as error:
            self.unwritten.append(target)
            self._warn(str(error))

    def _skip(self, message: str) -> None:
        self.skipped += 1
        self.bar.update()
        self._warn(message)

    def _warn(self, message: str) -> None:
        self.bar.write(printable(f"swin-det: warning: {message}"), sys.stderr)
