"""The files that list what a run found: its detections, its mistakes, and a submission."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.formats.folders import on_disk
from swin_det.data.values import Record
from swin_det.evaluation.coco import Evaluation
from swin_det.evaluation.error_types import BOTH, Error
from swin_det.evaluation.matches import MISSED, WRONG_CLASS
from swin_det.files import replacing
from swin_det.reporting.text_formats import csv_table

_MISTAKE_COLUMNS = "image kind class score left top right bottom labelled_as iou"


def write_detections(evaluation: Evaluation, path: Path) -> None:
    """Write a COCO results file. Its names let `eval` score it where the ids are others."""
    name_of = evaluation.class_of_id
    file_names = {image.id: image.file_name for image in evaluation.truth.images}

    def record_of(item: Annotation) -> Record:
        record = _ids(item) | dict(bbox=item.bbox, score=item.score)
        record |= dict(file_name=file_names[item.image_id], category_name=name_of[item.category_id])
        of_mask = dict(segmentation=item.segmentation, mask_score=item.mask_score)
        return record | {key: value for key, value in of_mask.items() if value is not None}

    _write_records(map(record_of, evaluation.detections), path)


def write_submission(evaluation: Evaluation, folder: Path) -> list[Path]:
    """Write a file of boxes and, if there are masks, one of those, as COCO's server takes them.
    It knows only the classes that the label file lists."""
    truth = evaluation.truth
    found = [item for item in evaluation.detections if item.category_id in truth.categories]
    name = on_disk(truth.path)[0].stem.removeprefix("image_info_").removeprefix("instances_")
    paths = []
    for kind in evaluation.precision:
        paths.append(folder / f"detections_{name}_{kind}_results.json")
        _write_records(_submitted(found, kind), paths[-1])
    return paths


def _submitted(found: list[Annotation], kind: str) -> Iterator[Record]:
    """A mask has no box beside it, or the server would take its size from the box."""
    for item in found:
        if kind == "bbox":
            yield _ids(item) | dict(bbox=[round(side, 2) for side in item.bbox], score=item.score)
        elif item.segmentation:
            score = item.score if item.mask_score is None else item.mask_score
            yield _ids(item) | dict(segmentation=item.segmentation, score=score)


def _ids(item: Annotation) -> Record:
    return dict(image_id=item.image_id, category_id=item.category_id)


def _write_records(records: Iterable[Record], path: Path) -> None:
    with replacing(path) as file:
        file.write(b"[")
        for number, record in enumerate(records):
            file.write(b",\n" if number else b"\n")
            file.write(json.dumps(record, default=bytes.decode).encode())
        file.write(b"\n]\n")


def write_mistakes(evaluation: Evaluation, errors: list[Error], path: Path) -> None:
    name_of = evaluation.class_of_id
    file_names = {image.id: image.file_name for image in evaluation.truth.images}

    def row_of(error: Error) -> list[object]:
        item, (x, y, width, height) = error.item, error.item.bbox
        return [
            file_names[item.image_id],
            WRONG_CLASS if error.kind == BOTH else error.kind,
            name_of[item.category_id],
            None if error.kind == MISSED else round(item.score, 4),
            *(round(side, 2) for side in (x, y, x + width, y + height)),
            error.label and name_of[error.label.category_id],
            error.iou and round(error.iou, 3),
        ]

    text = csv_table([_MISTAKE_COLUMNS.split(), *map(row_of, errors)])
    with replacing(path) as file:  # without the mark, Excel would not read other scripts as UTF-8
        file.write(text.encode("utf-8" if text.isascii() else "utf-8-sig"))
