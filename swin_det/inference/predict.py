"""Images, folders or videos, to drawn copies and a COCO `results.json`."""

import signal
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from swin_det.constants import DEFAULT_SCORE
from swin_det.data.geometry import tiles
from swin_det.data.media.files import find_media
from swin_det.errors import InputError, RunError, some_of
from swin_det.inference.base import Options
from swin_det.inference.detections import Detections
from swin_det.inference.detector import Detector, Score, load_predictor
from swin_det.inference.job import Job
from swin_det.inference.known_ids import find_ids
from swin_det.inference.overlap import Threads, cores_at_hand
from swin_det.inference.saving import check_formats, saving_labels
from swin_det.log import logger, logging_warnings, progress_bar
from swin_det.reporting.results_file import writing_results
from swin_det.signal_handlers import handling
from swin_det.work_folder import WorkFolder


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
    amp: bool = False,
    execution: str = "auto",
    prompt: str | None = None,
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
    model = load_predictor(
        checkpoint, device, runtime, amp, execution, prompt, config=config, image_size=image_size
    )
    batch_size = batch_size or (4 if model.device_type == "cuda" else 1)
    tile = model.record.tile if tile is None else tile
    options: Any = dict(score=score, tile=tile, batch_size=batch_size, **selection)
    detect: Callable[..., Iterator[Detections]] = partial(Detector(model).predict_each, **options)
    list(detect([]))  # so that a bad option is one error, and not a warning for each image
    used = (model.threshold or 0) if score == "auto" else score
    category_ids = labels.category_ids(model.classes) if labels else model.category_ids

    with (
        WorkFolder(out).locked(),
        handling(signal.default_int_handler, signal.SIGTERM),  # so that it cleans up
        writing_results(out, model.record.seen, used) as results,
        saving_labels(out, save, model.classes, category_ids) as sets,
        progress_bar(len(media), "image") as bar,
    ):
        at_once, start = 1 if tile else batch_size, perf_counter()
        threads = Threads.suiting(model.device_type, cores_at_hand())
        job = Job(
            model.reader, detect, at_once, threads, out, results, sets, bar, image_ids, category_ids
        )
        with logging_warnings():
            for is_video, items in groupby(media, lambda item: item.is_video):
                (job.videos if is_video else job.images)(items)
        if not results.images:
            raise InputError("None of the inputs could be used.")
    if job.drawn.spared:
        logger.info(job.drawn.describe_spared())
    failures = sets.failures.copy()
    if job.unwritten:
        failures.insert(0, f"{some_of(job.unwritten)} could not be written.")
    if failures:
        listing = some_of(failure.rstrip(".") for failure in failures)
        raise RunError(f"The results are complete, but other files are not: {listing}.")
    counts, times = dict(job.counts.most_common()), (perf_counter() - start, job.model_seconds)
    return Summary(results.images, counts, job.skipped, used, *times)
