"""Read detections, from a COCO results file or from another annotation file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations, check_records, inspect_annotations
from swin_det.data.labels.formats import coco, format_of
from swin_det.data.labels.formats.folders import last_part
from swin_det.data.labels.instance_records import drop_broken_rle, read_shape
from swin_det.data.labels.problems import Problem, Problems, refuse_errors
from swin_det.data.media.paths import NameIndex
from swin_det.data.values import ById, Position, Record, as_name, as_number, is_records, read_json
from swin_det.errors import InputError


class Results(NamedTuple):
    detections: list[Annotation]  # with the truth's ids; one that was a mask alone has no `bbox`
    problems: list[Problem]


def read_results(path: Path, truth: Annotations) -> Results:
    """A record's `file_name` and `category_name`, if it has them, take precedence over its ids."""
    is_json = format_of(path) is coco
    records = read_json(path) if is_json else _as_detections(inspect_annotations(path))
    if isinstance(records, dict) and "images" in records:
        records = _as_detections(check_records(coco.records_of(records, path), path))
    if not is_records(records):
        raise InputError(f"{path} is not a COCO results file: it is not a list of detections.")

    problems = Problems(path)
    images, category_names = ById({i.id: i for i in truth.images}), ById(truth.all_categories)
    id_of_class = {name: key for key, name in truth.categories.items()}
    by_name = {image.file_name: image for image in truth.images if image.file_name}
    names = NameIndex(by_name)

    if _are_saved_copies(records, by_name):
        for record in records:
            record["file_name"] = record["saved_as"]

    detections = []
    for position, record in enumerate(records, start=1):
        record["id"] = Position(position)
        label = f"detection {record['id']}"
        image, stated = images.get(record.get("image_id")), record.get("image_id")
        if by_name and isinstance(record.get("file_name"), str):
            stated = record["file_name"]
            if image is None or image.file_name != stated:
                matches = names.closest(stated)
                image = by_name[matches[0]] if len(matches) == 1 else None
        if image is None:
            remedy = f"Score against the file that they were made for, which is not {truth.path}."
            problems.error("detections on unknown images", f"{label} (image {stated!r})", remedy)
        name = as_name(record.get("category_name")) or category_names.get(record.get("category_id"))
        if name is None:
            remedy = f"Use the category ids of {truth.path}, not a model's label numbers."
            item = f"{label} (category {record.get('category_id')!r})"
            problems.error("detections of unknown categories", item, remedy)
        elif name not in id_of_class:
            remedy = "They are not scored."
            problems.warn("detections of classes the truth lacks", f"{label} ({name!r})", remedy)
        record["score"] = as_number(record.get("score"))
        if record["score"] is None:
            problems.error("detections with no score", label, "Give each a number.")
        if read_shape(record, image, problems, "detections") and image and name in id_of_class:
            if record["bbox"] and min(record["bbox"][2:]) < 0:
                problems.error("detections with a negative side", label, "Write [x, y, w, h].")
            record.update(image_id=image.id, category_id=id_of_class[name])
            detections.append(record)
    detections = drop_broken_rle(detections, problems, "detections")
    refuse_errors(problems.found())
    return Results(list(map(_as_annotation, detections)), problems.found())


def _are_saved_copies(records: Any, file_names: Iterable[str]) -> bool:
    """Return whether the truth is of the copies that `predict --save` made, under new names."""
    if not all(type(r.get("saved_as")) is type(r.get("file_name")) is str for r in records):
        return False
    names = set(map(last_part, file_names))
    images = {(record["saved_as"], last_part(record["file_name"])) for record in records}
    return sum(copy in names for copy, _ in images) >= sum(own in names for _, own in images)


def _as_annotation(record: Record) -> Annotation:
    shape = record["bbox"] or [], record["segmentation"]
    scores: Any = dict(score=record["score"], mask_score=as_number(record.get("mask_score")))
    return Annotation(record["image_id"], record["category_id"], *shape, **scores)


def _as_detections(labels: Annotations) -> list[Record]:
    refuse_errors(labels.problems)
    file_names = {image.id: image.file_name for image in labels.images}
    return [
        dict(
            image_id=item.image_id,
            file_name=file_names[item.image_id] or None,
            category_name=labels.categories[item.category_id],
            bbox=item.bbox,
            segmentation=item.segmentation,
            score=item.score,
        )
        for item in labels.instances
        if not item.iscrowd
    ]
