"""A label file's checked contents, the same for training, scoring and `check`."""

import gc
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count, cycle, product
from math import dist
from pathlib import Path

from swin_det.data.geometry import tiles
from swin_det.data.geometry.objects import Annotation, corners_of
from swin_det.data.labels.doubts import without_repeats
from swin_det.data.labels.formats import coco, format_of
from swin_det.data.labels.formats.folders import on_disk
from swin_det.data.labels.image_records import STRICT, Leniency, attach_files, read_image_records
from swin_det.data.labels.instance_records import read_instances
from swin_det.data.labels.problems import Problem, Problems, refuse_errors
from swin_det.data.media.images import ImageRecord
from swin_det.data.values import (
    ById,
    Id,
    Position,
    Record,
    Records,
    as_id,
    as_name,
    id_order,
    too_large,
)

_BACKGROUND = "background"
_CORNER_SLACK = 0.1  # pixels


@dataclass(frozen=True)
class Annotations:
    """All ids are the file's own."""

    path: Path
    images: list[ImageRecord]
    instances: list[Annotation]
    categories: dict[Id, str]  # one id for each class
    all_categories: dict[Id, str]  # also those that repeat a name or only group others
    problems: list[Problem]
    notes: Sequence[str] = ()
    image_folder: Path | None = None
    opened_files: Collection[str] = ()  # the label files and lists read, apart from `path`
    frequencies: Mapping[str, str] = field(default_factory=dict)  # LVIS's r, c or f, by class

    @property
    def classes(self) -> tuple[str, ...]:
        """The names in order of id, as COCO-trained models number them."""
        return tuple(self.categories[key] for key in sorted(self.categories, key=id_order))

    @property
    def has_masks(self) -> bool:
        """Whether any object has a mask that is more than its box."""
        return any(map(_has_mask, self.instances))

    @property
    def most_objects(self) -> int:
        """The largest number of objects in one image, apart from crowds."""
        counts = Counter(item.image_id for item in self.instances if not item.iscrowd)
        return max(counts.values(), default=0)

    def category_ids(self, classes: Sequence[str]) -> list[Id]:
        """This file's id for each class; one that it lacks gets an unused id."""
        ids = {name: category for category, name in self.categories.items()}
        unused = count(max((k for k in self.all_categories if isinstance(k, int)), default=0) + 1)
        return [ids[name] if name in ids else next(unused) for name in map(as_name, classes)]

    def class_of_id(self, classes: Sequence[str]) -> dict[Id, str]:
        """Return the classes by the ids that `category_ids` gives them."""
        return dict(zip(self.category_ids(classes), classes, strict=True))

    def by_image(self) -> dict[Id, list[Annotation]]:
        grouped: dict[Id, list[Annotation]] = {image.id: [] for image in self.images}
        for instance in self.instances:
            grouped[instance.image_id].append(instance)
        return grouped

    def training_crops(self, side: int) -> Iterator[tiles.Crop]:
        """Yield the samples of one epoch with `--tile side`."""
        by_image = self.by_image()
        for image in self.images:
            boxes = corners_of(by_image[image.id])
            yield from tiles.training_crops(image.height, image.width, boxes, side)

    def __deepcopy__(self, memo: object) -> "Annotations":
        return self  # mmengine copies the arguments of whatever it builds

    def only(self, image_ids: set[Id]) -> "Annotations":
        images = [image for image in self.images if image.id in image_ids]
        instances = [item for item in self.instances if item.image_id in image_ids]
        return replace(self, images=images, instances=instances)


def read_annotations(path: Path, image_folder: Path | None = None) -> Annotations:
    """With `image_folder`, each image is found there and checked against its header."""
    annotations = inspect_annotations(path, image_folder)
    refuse_errors(annotations.problems)
    return annotations


def inspect_annotations(
    path: Path, image_folder: Path | None = None, leniency: Leniency = STRICT
) -> Annotations:
    """Like `read_annotations`, but lists errors in place of raising them."""
    kind, problems = format_of(path), Problems(path)
    if kind is not coco:  # the others need their images to know which there are, and how large
        image_folder = image_folder or kind.image_folder(path)
    try:
        with without_collection():
            records = kind.read(path, image_folder, problems)
            return check_records(records, path, image_folder, leniency, problems)
    except MemoryError as error:
        raise too_large(on_disk(path)[0]) from error


@contextmanager
def without_collection() -> Iterator[None]:
    """Python's cycle collector would walk COCO's millions of lists again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def check_records(
    records: Records,
    path: Path,
    image_folder: Path | None = None,
    leniency: Leniency = STRICT,
    problems: Problems | None = None,
) -> Annotations:
    problems = problems or Problems(path)
    names = _read_categories(records.categories, problems)
    images, annotations = read_image_records(records.images, names, problems), records.annotations
    for key in images.keys() & records.predicted:
        images[key].is_predicted = True
    if image_folder is not None:
        absent = attach_files([*images.values()], records, image_folder, path, problems, leniency)
        if skipped := dict.fromkeys(absent, True):
            images = {key: image for key, image in images.items() if key not in skipped}
            is_skipped = ById(dict.fromkeys(images, False) | skipped)
            annotations = [item for item in annotations if not is_skipped.get(item.get("image_id"))]
    if records.is_normalised:
        annotations = list(_in_pixels(annotations, images))
    if records.marks_rle_as_crowd:
        _read_crowds_as_objects(annotations, problems)
    instances = read_instances(annotations, images, names, problems, leniency.clips_boxes)
    classes = _settle_classes(records.categories, names, instances, problems)
    instances = without_repeats(_shared_by_repeats(instances, images), names, problems)
    if any(item.segmentation for item in instances) and not any(map(_has_mask, instances)):
        problems.note("Every polygon is only its own box, so these labels are read as boxes alone.")
    return Annotations(
        path,
        list(images.values()),
        instances,
        classes,
        names,
        problems.found(),
        problems.notes,
        image_folder,
        records.opened_files,
        {
            as_name(c.get("name")) or "": c["frequency"]
            for c in records.categories
            if "frequency" in c
        },
    )


def _has_mask(item: Annotation) -> bool:
    """Some tools write each box as a polygon too."""
    mask = item.segmentation
    if not (isinstance(mask, list) and len(mask) == 1 and len(mask[0]) in (8, 10)):
        return bool(mask)
    xs, ys = mask[0][::2], mask[0][1::2]
    corners = product((min(xs), max(xs)), (min(ys), max(ys)))
    points = list(zip(xs, ys, strict=True))
    return not all(
        any(dist(corner, point) < _CORNER_SLACK for point in points) for corner in corners
    )


def _read_crowds_as_objects(annotations: list[Record], problems: Problems) -> None:
    marked = [a for a in annotations if a.get("iscrowd") and type(a.get("segmentation")) is dict]
    for record in marked:
        record["iscrowd"] = 0
    if marked:
        problems.note(
            f"supervision marked {len(marked)} masks with holes or several parts iscrowd. They are "
            "read as objects."
        )


def _shared_by_repeats(
    instances: list[Annotation], images: dict[Id, ImageRecord]
) -> list[Annotation]:
    """Give each record of an image that is listed twice the objects of the others too."""
    ids_of = defaultdict(list)
    for key, image in images.items():
        ids_of[image.path or key].append(key)
    if len(ids_of) == len(images):
        return instances
    return [
        replace(item, image_id=key)
        for item in instances
        for key in ids_of[images[item.image_id].path or item.image_id]
    ]


def _in_pixels(annotations: list[Record], images: dict[Id, ImageRecord]) -> Iterator[Record]:
    for item in annotations:
        image = images[item["image_id"]]
        if not image.width:  # it cannot be read, which is reported
            continue
        for numbers in item.get("segmentation") or [item["bbox"]]:
            pairs = zip(numbers, cycle((image.width, image.height)))
            # To four decimals; `round` with digits takes several times as long.
            numbers[:] = [round(fraction * side * 1e4) / 1e4 for fraction, side in pairs]
        yield item


def _read_categories(records: list[Record], problems: Problems) -> dict[Id, str]:
    names: dict[Id, str] = {}
    for position, record in enumerate(records, start=1):
        key, name = as_id(record.get("id")), as_name(record.get("name"))
        if key is None or name is None:
            problems.error("categories with no id or name", str(Position(position)), "Add them.")
        if key is not None and names.setdefault(key, name or "") != (name or ""):
            remedy = "Give each class an id of its own, in its annotations too."
            problems.error("ids that several categories share", repr(key), remedy)
    return names


def _settle_classes(
    records: list[Record], names: dict[Id, str], instances: list[Annotation], problems: Problems
) -> dict[Id, str]:
    """Categories of one name are one class, under its most used id. An unused category is
    not a class if it is the parent of others, as in Roboflow's files, or names the background."""
    uses = Counter(instance.category_id for instance in instances)
    pairs = [(as_name(r.get("supercategory")), as_name(r.get("name"))) for r in records]
    parents = {parent for parent, name in pairs if parent != name}
    id_of_name: dict[str, Id] = {}
    for key in sorted(names, key=lambda key: -uses[key]):
        if uses[key] or not (names[key] in parents or names[key].strip("_").lower() == _BACKGROUND):
            id_of_name.setdefault(names[key], key)
    if len({names[key] for key in uses}) < len(uses):
        for instance in instances:
            instance.category_id = id_of_name[names[instance.category_id]]

    single = {instance.category_id for instance in instances if not instance.iscrowd}
    for name, key in id_of_name.items():
        if uses[key] and key not in single:
            remedy = "Crowds are neither trained on nor scored; set iscrowd to 0 on single objects."
            problems.warn("classes whose every annotation is a crowd", repr(name), remedy)
    return {key: name for name, key in id_of_name.items()}
