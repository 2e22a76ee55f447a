"""The files that list what a run found: its detections, its mistakes, and a submission."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.formats.folders import on_disk
from swin_det.data.values import Record
from swin_det.evaluation.coco import Evaluation
from swin_det.evaluation.error_types import BOTH, Error
from swin_det.evaluation.mistakes import MISSED, WRONG_CLASS
from swin_det.files import replacing
from swin_det.reporting.text_formats import csv_table
from swin_det.work_folder import SUBMISSION

_MISTAKE_COLUMNS = "image kind class score left top right bottom labelled_as iou"


def result_record(item: Annotation, **names: object) -> Record:
    """Return a record of a COCO results file. `names` let `eval` score it where ids are others."""
    record = dict(image_id=item.image_id, category_id=item.category_id, **names)
    record |= dict(bbox=item.bbox or None, score=item.score)
    record |= dict(segmentation=item.segmentation, mask_score=item.mask_score)
    return {key: value for key, value in record.items() if value is not None}


def write_detections(evaluation: Evaluation, path: Path) -> None:
    name_of = evaluation.class_of_id
    file_names = {image.id: image.file_name for image in evaluation.truth.images}
    records = (
        result_record(i, file_name=file_names[i.image_id], category_name=name_of[i.category_id])
        for i in evaluation.detections
    )
    _write_records(records, path)


def write_one_kind(
    truth: Annotations, found: list[Annotation], classes: Sequence[str], kind: str, path: Path
) -> None:
    """Write the boxes or the masks, as mmdet does. A class that the labels lack is named."""
    unlisted = {
        k: name for k, name in truth.class_of_id(classes).items() if k not in truth.categories
    }
    items = (_of_one_kind(item, kind) for item in found)
    _write_records(
        (result_record(i, category_name=unlisted.get(i.category_id)) for i in items), path
    )


def write_submission(evaluation: Evaluation, folder: Path) -> list[str]:
    """Write a file of boxes and, if there are masks, one of those, as COCO's server takes them.
    It knows only the classes that the label file lists. Return the files' names."""
    truth, names = evaluation.truth, []
    found = [item for item in evaluation.detections if item.category_id in truth.categories]
    split = on_disk(truth.path)[0].stem.removeprefix("image_info_").removeprefix("instances_")
    for kind in evaluation.rankings:
        # A mask has no box beside it, or the server would take its size from the box.
        items = (replace(i, bbox=[round(n, 2) for n in i.bbox if kind == "bbox"]) for i in found)
        names.append(SUBMISSION.format(f"{split}_{kind}"))
        _write_records((result_record(_of_one_kind(i, kind)) for i in items), folder / names[-1])
    return names


def _of_one_kind(item: Annotation, kind: str) -> Annotation:
    if kind == "bbox":
        return replace(item, segmentation=None, mask_score=None)
    score = item.score if item.mask_score is None else item.mask_score
    return replace(item, score=score, mask_score=None)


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
