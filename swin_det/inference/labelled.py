"""Score a checkpoint or an exported file on labelled images, with no runner."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from swin_det.choices import Request
from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.overlap import unknown_classes
from swin_det.data.media.images import ImageRecord, read_image
from swin_det.evaluation.coco import Evaluation, score_detections, scoring_limit
from swin_det.faults import PREDICTING_REMEDY, explaining_faults
from swin_det.inference.base import LoadedPredictor, Options, TiledPredictor, batched
from swin_det.inference.detections import annotations_of
from swin_det.inference.overlap import Threads, cores_at_hand, in_order
from swin_det.inference.pixels import PixelReader
from swin_det.log import Notes, logging_warnings, progress_bar

Loaded = tuple[ImageRecord, np.ndarray]  # an image and its pixels


class Scoring:
    """Finds the objects in a set's images, and scores them as validation does."""

    def __init__(self, model: LoadedPredictor, labels: Annotations, request: Request) -> None:
        self._model, self._labels, self._request = model, labels, request
        self._predictor = model.augmented() if request.tta else model
        if model.record.tile:
            self._predictor = TiledPredictor(self._predictor, model.record.tile)
        self._options = Options(
            max_detections=request.max_detections,
            batch_size=request.batch_size or 1,
            warns_of_limit=False,
        )
        model.check(self._options)
        self._category_ids = labels.category_ids(model.classes)
        self.notes = Notes()
        if names := unknown_classes(labels, model.classes):
            self.notes.warn(
                f"The labels of {names} count as missed, as the model has no such class."
            )

    def run(self) -> Evaluation:
        images, threads = (
            self._labels.images,
            Threads.suiting(self._model.device_type, cores_at_hand()),
        )
        loaded = in_order(self.read, images, threads.files, _bytes_in)
        batches = batched(loaded, 1 if self._model.record.tile else self._options.batch_size)
        answers = in_order(
            self.detect, batches, threads.model, lambda batch: sum(p.nbytes for _, p in batch)
        )
        detections: list[Annotation] = []
        with (
            progress_bar(len(images), "image", desc="testing") as bar,
            logging_warnings(),
            explaining_faults(PREDICTING_REMEDY),
        ):
            for answer in answers:
                detections += chain.from_iterable(answer)
                bar.update(len(answer))
        return self.score(detections)

    def read(self, image: ImageRecord) -> Loaded:
        return image, read_pixels(image, self._model.reader)

    def detect(self, batch: Sequence[Loaded]) -> list[list[Annotation]]:
        found = self._predictor.predict([pixels for _, pixels in batch], self._options)
        pairs = zip(found, batch, strict=True)
        return [annotations_of(each, image.id, self._category_ids) for each, (image, _) in pairs]

    def score(self, detections: list[Annotation]) -> Evaluation:
        model, labels, request = self._model, self._labels, self._request
        are_only_boxes = any(i.segmentation for i in labels.instances) and not labels.has_masks
        kinds = ["bbox", "segm"] if model.has_masks and not are_only_boxes else ["bbox"]
        limit = scoring_limit([labels], request.max_detections, model.record.tile)
        return score_detections(labels, detections, kinds, request.scorer, limit, model.classes)


def read_pixels(image: ImageRecord, reader: PixelReader) -> np.ndarray:
    """Read an image the way that its labels were drawn."""
    if reader.is_raw:
        return reader.read(image.path)
    return read_image(Path(image.path), image.as_stored, reader.value_range)


def _bytes_in(image: ImageRecord) -> int:
    return 3 * image.width * image.height
