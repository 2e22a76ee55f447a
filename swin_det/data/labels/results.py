"""Read detections, from a COCO results file, a folder of YOLO's, or another set of labels."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from swin_det.data.geometry.masks import box_of
from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels import misreadings
from swin_det.data.labels.annotations import Annotations, check_records, inspect_annotations
from swin_det.data.labels.formats import coco, folders, format_of, yolo, yolo_layout
from swin_det.data.labels.formats.folders import last_part, stem_of
from swin_det.data.labels.formats.yolo_lines import Line, objects_in
from swin_det.data.labels.image_records import Leniency
from swin_det.data.labels.instance_records import drop_broken_rle, read_shape
from swin_det.data.labels.problems import Problem, Problems, refuse_errors
from swin_det.data.labels.source import DataSource
from swin_det.data.media.files import IMAGE_SUFFIXES
from swin_det.data.media.images import ImageRecord
from swin_det.data.media.paths import NameIndex
from swin_det.data.values import (
    ById,
    Position,
    Record,
    as_id,
    as_name,
    as_number,
    as_numbers,
    as_whole,
    is_records,
    read_json,
)
from swin_det.errors import InputError

_UNCLIPPED = Leniency(clips_boxes=False)


class Results(NamedTuple):
    detections: list[Annotation]  # with the truth's ids; one that was a mask alone has no `bbox`
    problems: list[Problem]


def read_results(path: Path, truth: Annotations, split: str | None = None) -> Results:
    """A record's `file_name` and `category_name`, if it has them, take precedence over its ids."""
    problems = Problems(path)
    records = _read_records(path, truth, split, problems)
    images, category_names = ById({i.id: i for i in truth.images}), ById(truth.all_categories)
    id_of_class = {name: key for key, name in truth.categories.items()}
    by_name = {image.file_name: image for image in truth.images if image.file_name}
    names = NameIndex(by_name)

    if _are_saved_copies(records, by_name):
        for record in records:
            record["file_name"] = record["saved_as"]
    elif _name_images_by_stem(records, truth):
        _name_classes_by_place(records, truth)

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
    found = list(map(_as_annotation, detections))
    if form := misreadings.likely_box_form(found, truth):
        raise InputError(
            f"The boxes in {path} fit the labels far better as {form}. Write them as COCO's "
            "[left, top, width, height], in pixels."
        )
    return Results(found, problems.found())


def _read_records(path: Path, truth: Annotations, split: str | None, problems: Problems) -> Any:
    if path.is_dir() and (files := _yolo_predictions_in(path)):
        return _read_yolo(path, files, truth, problems)
    if path.is_dir() or path.suffix.lower() == ".yaml":
        path = DataSource(path).for_testing(split)[0].file
    if format_of(path) is not coco:
        return _as_detections(inspect_annotations(path, None, _UNCLIPPED))
    records = read_json(path)
    if isinstance(records, dict) and "images" in records:
        return _as_detections(check_records(coco.records_of(records, path), path, None, _UNCLIPPED))
    if not is_records(records):
        raise InputError(f"{path} is not a COCO results file: it is not a list of detections.")
    return records


def _yolo_predictions_in(folder: Path) -> list[str]:
    """Return the label files of a folder that is no data set, as it lacks images or names."""
    texts = folders.files_below(folder, [yolo.SUFFIX], whole=True)
    files = [name for name in texts if folders.starts_with(folder / name, yolo.SIGN)]
    has_images = any(folders.files_below(folder, IMAGE_SUFFIXES, whole=True))
    return [] if has_images and yolo_layout.names_near(folder) else files


def _read_yolo(folder: Path, files: list[str], truth: Annotations, problems: Problems) -> Any:
    """The images, and any names that the folder lacks, are the truth's."""
    names = dict(enumerate(truth.classes))
    if yolo_layout.names_file(folder):
        names = yolo_layout.class_names(folder, problems)
    find_image, lines = _finder_by_stem(truth), []
    for number, name in enumerate(files):
        texts = folders.read_lines(folder / name)
        lines += [Line.of(number, f"{name}:{n}", text) for n, text in texts]
    records = list(objects_in(lines, names, problems))
    for record in records:
        name = files[record.pop("image_id")]
        record.update(file_name=name, category_name=names[record["category_id"]])
        if image := find_image(folders.without_suffix(name)):
            record.update(image_id=image.id, file_name=image.file_name)
            for numbers in record.get("segmentation") or [record["bbox"]]:
                numbers[:] = [
                    n * side for n, side in zip(numbers, cycle((image.width, image.height)))
                ]
            if "segmentation" in record:
                record["bbox"] = box_of(record["segmentation"])
    return records


def _finder_by_stem(truth: Annotations) -> Callable[[str], ImageRecord | None]:
    by_stem = {stem_of(image.file_name): image for image in truth.images if image.file_name}
    index = NameIndex(by_stem)
    # Ultralytics writes a stem of digits as a number, without its leading zeros.
    numbers = Counter(as_whole(last_part(stem)) for stem in by_stem)
    by_number = {as_whole(last_part(stem)): image for stem, image in by_stem.items()}

    @cache
    def find(stem: str) -> ImageRecord | None:
        if len(matches := index.closest(stem)) == 1:
            return by_stem[matches[0]]
        return by_number[int(stem)] if stem.isdecimal() and numbers[int(stem)] == 1 else None

    return find


def _name_images_by_stem(records: list[Record], truth: Annotations) -> bool:
    """Where each `image_id` is a file's stem, as Ultralytics writes it, make it the image's id.
    Only a COCO file has ids of its own, which then come first."""
    if any("category_name" in record for record in records[:1]):  # they are ours
        return False
    stated = {str(as_id(record.get("image_id"))) for record in records}
    own_ids = ById({image.id: image for image in truth.images})
    if format_of(truth.path) is coco and all(map(own_ids.get, stated)):
        return False
    find_image = _finder_by_stem(truth)
    if not all(images := {stem: find_image(stem) for stem in stated}.values()):
        return False
    ids = {stem: image.id for stem, image in zip(stated, images, strict=True) if image}
    for record in records:
        record["image_id"] = ids[str(as_id(record["image_id"]))]
    return True


def _name_classes_by_place(records: list[Record], truth: Annotations) -> None:
    """Such files count the classes from 0 or from 1, by their writer's version. Of the countings
    that have all their ids, take the one that fits the labels."""
    ids = {as_id(record.get("category_id")) for record in records}
    places: list[Any] = [dict(enumerate(truth.classes, first)) for first in (0, 1)]
    countings: list[Any] = [each for each in [truth.categories, *places] if ids.issubset(each)]
    id_of_class = {name: key for key, name in truth.categories.items()}
    boxed = [r for r in records if len(as_numbers(r.get("bbox")) or ()) == 4]

    def fit(names: dict[Any, str]) -> int:
        classes = (id_of_class[names[as_id(r["category_id"])]] for r in boxed)
        pairs = zip(boxed, classes, strict=True)
        found = [Annotation(r["image_id"], key, as_numbers(r["bbox"]) or []) for r, key in pairs]
        return misreadings.count_hits(found, truth)[0]

    if countings:
        names = max(countings, key=fit)
        for record in records:
            record["category_name"] = names[as_id(record["category_id"])]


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
