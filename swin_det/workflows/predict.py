"""Photos, folders or videos, to drawn pictures and a COCO `results.json`."""

import json
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from tqdm import tqdm

from swin_det.data.annotations import Annotations, read_annotations
from swin_det.data.media import Media, Video, find_media
from swin_det.data.photo_paths import NameIndex
from swin_det.data.photos import PhotoError, read_photo
from swin_det.data.values import Id
from swin_det.errors import InputError, printable, some_of
from swin_det.inference.detections import Detections
from swin_det.pictures.overlay import Shape, draw_shapes
from swin_det.plugin.console import progress_bar
from swin_det.weights.checkpoint import replacing
from swin_det.workflows.config import blaming
from swin_det.workflows.detector import DEFAULT_SCORE, Detector, check_options, choose_device
from swin_det.workflows.saved_model import load_model

RESULTS = "results.json"
_LEAST_SHARE_OF_FRAMES = 0.9  # a container's count is an estimate
_JPEG_QUALITY, _LONGEST_JPEG_SIDE = 90, 65500


@dataclass
class Tally:
    photos: int = 0  # and frames
    objects: int = 0
    unreadable: int = 0


def predict(
    checkpoint: str | Path,
    inputs: Sequence[str | Path],
    out: str | Path,
    *,
    score: float = DEFAULT_SCORE,
    tile: int | None = None,
    batch_size: int | None = None,
    image_size: tuple[int, int] | None = None,
    device: str | None = None,
    config: str | Path | None = None,
    ids: str | Path | None = None,
) -> Tally:
    """The arguments are the command's flags."""
    out, chosen_device = Path(out).expanduser(), choose_device(device)
    batch_size = batch_size or (4 if chosen_device.type == "cuda" else 1)
    check_options(score, tile, batch_size)
    media = find_media(inputs, out)
    labels = read_annotations(Path(ids)) if ids else None
    image_ids = _image_ids(media, labels) if labels else {}
    saved = load_model(checkpoint, config, image_size)
    detector = Detector(saved, chosen_device)
    category_ids = (
        labels.category_ids(saved.classes)
        if labels
        else [saved.category_ids.get(name, n) for n, name in enumerate(saved.classes, 1)]
    )
    with blaming(f"Cannot make {out}"):
        out.mkdir(parents=True, exist_ok=True)

    detect = partial(detector.predict_each, score=score, tile=tile, batch_size=batch_size)
    with replacing(out / RESULTS) as file, progress_bar(len(media), "photo") as bar:
        job = _Job(detect, out, file, bar, image_ids, category_ids)
        file.write(b"[")
        for is_video, items in groupby(media, lambda item: item.is_video):
            (job.videos if is_video else job.photos)(items)
        file.write(b"\n]\n")
        if not job.tally.photos:
            raise InputError("None of the inputs could be read.")
    return job.tally


def _image_ids(media: Sequence[Media], labels: Annotations) -> dict[str, Id]:
    id_of_name, index = (
        {i["file_name"]: i["id"] for i in labels.images if i["file_name"]},
        NameIndex(),
    )
    for name in id_of_name:
        index.add(name)
    matches = {item.name: index.closest(item.path.as_posix()) for item in media}
    if unknown := [repr(name) for name, found in matches.items() if len(found) != 1]:
        raise InputError(
            f"{labels.path} has no one image for {some_of(unknown)}. Leave them, or --ids, out."
        )
    return {name: id_of_name[found[0]] for name, found in matches.items()}


@dataclass
class _Job:
    """Holds a batch at a time: each result goes to disk as it comes."""

    detect: Callable[[Iterable[np.ndarray]], Iterator[Detections]]
    out: Path
    results: BinaryIO
    bar: tqdm
    image_ids: dict[str, Id]
    category_ids: Sequence[Id]

    def __post_init__(self) -> None:
        self.tally = Tally()

    def photos(self, items: Iterable[Media]) -> None:
        for item, picture in self._drawn(self._readable(items)):
            with blaming(f"Cannot write to {self.out}"):
                picture.thumbnail((_LONGEST_JPEG_SIDE, _LONGEST_JPEG_SIDE))
                picture.save(self._target(item), quality=_JPEG_QUALITY)

    def videos(self, items: Iterable[Media]) -> None:
        for item in items:
            with closing(Video(item.path)) as video:
                self.bar.total += max(video.stated_frames - 1, 0)
                before = self.tally.photos
                frames = ((item, frame, dict(frame=n)) for n, frame in enumerate(video.frames()))
                for _, picture in self._drawn(frames):
                    video.write(np.asarray(picture), self._target(item))
                read = self.tally.photos - before
                if read < max(video.stated_frames * _LEAST_SHARE_OF_FRAMES, 1):
                    self._report(f"Cannot read the video {str(item.path)!r} past frame {read}.")

    def _readable(
        self, items: Iterable[Media]
    ) -> Iterator[tuple[Media, np.ndarray, dict[str, int]]]:
        for item in items:
            try:
                yield item, read_photo(item.path), {}
            except PhotoError as error:
                self._report(f"Skipped {str(item.path)!r}: {error.reason}.")
                self.bar.update()

    def _drawn(
        self, photos: Iterable[tuple[Media, np.ndarray, dict[str, int]]]
    ) -> Iterator[tuple[Media, Image.Image]]:
        waiting: deque[tuple[Media, np.ndarray, dict[str, int]]] = deque()

        def pixels() -> Iterator[np.ndarray]:
            for entry in photos:
                waiting.append(entry)
                yield entry[1]

        for found in self.detect(pixels()):
            item, photo, fields = waiting.popleft()
            self.tally.photos += 1
            image_id = self.image_ids.get(item.name, self.tally.photos)
            self._record(found, dict(image_id=image_id, file_name=item.name, **fields))
            yield item, draw_shapes(photo, _shapes(found))
            self.bar.update()

    def _record(self, found: Detections, photo: dict[str, Any]) -> None:
        for index, (left, top, right, bottom) in enumerate(found.boxes.tolist()):
            record = photo | dict(
                category_id=self.category_ids[found.labels[index]],
                category_name=found.class_names[index],
                bbox=[round(side, 3) for side in (left, top, right - left, bottom - top)],
                score=float(found.scores[index]),
            )
            if found.patches is not None:
                record["segmentation"] = found.patches[index].to_rle(*found.size)
            self.results.write(
                (",\n" if self.tally.objects else "\n").encode() + json.dumps(record).encode()
            )
            self.tally.objects += 1

    def _target(self, item: Media) -> Path:
        (self.out / item.drawn_name).parent.mkdir(parents=True, exist_ok=True)
        return self.out / item.drawn_name

    def _report(self, message: str) -> None:
        self.tally.unreadable += 1
        self.bar.write(printable(f"swin-det: warning: {message}"), sys.stderr)


def _shapes(found: Detections) -> list[Shape]:
    shapes = [
        Shape(box, label, name, f"{score:.2f}")
        for box, label, name, score in zip(
            found.boxes.tolist(),
            found.labels.tolist(),
            found.class_names,
            found.scores,
            strict=True,
        )
    ]
    if found.patches is None:
        return shapes
    return [
        s._replace(patch=p.pixels, corner=(p.left, p.top))
        for s, p in zip(shapes, found.patches, strict=True)
    ]
