"""The one reader of COCO annotation files, for training, scoring and `check` alike."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from swin_det.data.images import attach_photos, read_images
from swin_det.data.instances import read_instances
from swin_det.data.problems import Problem, Problems, refuse_errors
from swin_det.data.values import (
    Id,
    Position,
    Record,
    as_id,
    as_name,
    id_order,
    is_records,
    read_json,
)
from swin_det.errors import InputError

_BACKGROUND = "background"
_shared: dict[tuple[Path, Path | None], "Annotations"] | None = None


@dataclass(frozen=True)
class Annotations:
    """All ids are the file's own."""

    path: Path
    images: list[Record]
    instances: list[Record]
    categories: dict[Id, str]  # one id for each class
    all_categories: dict[Id, str]  # also those that repeat a name or only group others
    problems: list[Problem]

    @property
    def classes(self) -> tuple[str, ...]:
        """The names in order of id, as COCO-trained models number them."""
        return tuple(self.categories[key] for key in sorted(self.categories, key=id_order))

    @property
    def has_masks(self) -> bool:
        return any(instance["segmentation"] for instance in self.instances)

    def category_ids(self, classes: Sequence[str]) -> list[Id]:
        """This file's id for each class; one that it lacks gets an unused id."""
        ids = {name: category for category, name in self.categories.items()}
        unused = count(max((k for k in self.all_categories if isinstance(k, int)), default=0) + 1)
        return [ids[name] if name in ids else next(unused) for name in map(as_name, classes)]

    def by_image(self) -> dict[Id, list[Record]]:
        grouped: dict[Id, list[Record]] = {image["id"]: [] for image in self.images}
        for instance in self.instances:
            grouped[instance["image_id"]].append(instance)
        return grouped

    def only(self, image_ids: set[Id]) -> "Annotations":
        return replace(
            self,
            images=[image for image in self.images if image["id"] in image_ids],
            instances=[item for item in self.instances if item["image_id"] in image_ids],
        )


def read_annotations(path: Path, photos: Path | None = None) -> Annotations:
    """With `photos`, each image is found there and checked against its header."""
    annotations = inspect_annotations(path, photos)
    refuse_errors(annotations.problems)
    return annotations


def inspect_annotations(path: Path, photos: Path | None = None) -> Annotations:
    """Like `read_annotations`, but lists errors in place of raising them."""
    key = (path.absolute(), photos and photos.absolute())
    cache = {} if _shared is None else _shared
    if key not in cache:
        with _without_collection():
            cache[key] = parse_annotations(read_json(path), path, photos)
    return cache[key]


@contextmanager
def reading_once() -> Iterator[None]:
    """Share each file among the checks, the data sets and the metrics that are built within."""
    global _shared
    _shared = {}
    try:
        yield
    finally:
        _shared = None


@contextmanager
def _without_collection() -> Iterator[None]:
    """Python's cycle collector would walk COCO's millions of lists again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def parse_annotations(contents: object, path: Path, photos: Path | None = None) -> Annotations:
    if not isinstance(contents, dict):
        raise InputError(f"{path} is not a COCO annotation file: it is not a JSON object.")
    contents["annotations"] = contents.get("annotations") or []  # COCO's test-dev files have none
    for section in ("images", "categories", "annotations"):
        records = contents.get(section)
        if not is_records(records) or not (records or section == "annotations"):
            raise InputError(f"{path} is not a COCO annotation file: it has no list of {section}.")

    problems = Problems(path)
    images = read_images(contents["images"], problems)
    if photos is not None:
        attach_photos(list(images.values()), photos, path, problems)
    names = _read_categories(contents["categories"], problems)
    instances = read_instances(contents["annotations"], images, names, problems)
    classes = _settle_classes(contents["categories"], names, instances, problems)
    return Annotations(path, list(images.values()), instances, classes, names, problems.found())


def _read_categories(records: list[Record], problems: Problems) -> dict[Id, str]:
    names: dict[Id, str] = {}
    for position, record in enumerate(records, start=1):
        key, name = as_id(record.get("id")), as_name(record.get("name"))
        if key is None or name is None:
            problems.error(
                "categories with no id or no name",
                str(Position(position)),
                "Give each both.",
            )
        if key is not None and names.setdefault(key, name or "") != (name or ""):
            remedy = "Give each class an id of its own, in its annotations too."
            problems.error("ids that several categories share", repr(key), remedy)
    return names


def _settle_classes(
    records: list[Record], names: dict[Id, str], instances: list[Record], problems: Problems
) -> dict[Id, str]:
    """Categories of one name are one class, under its most used id. An unused category is no
    class if it only heads others, as in Roboflow's files, or stands for the background."""
    uses = Counter(instance["category_id"] for instance in instances)
    parents = {
        parent
        for record in records
        if (parent := as_name(record.get("supercategory"))) != as_name(record.get("name"))
    }
    id_of_name: dict[str, Id] = {}
    for key in sorted(names, key=lambda key: -uses[key]):
        if uses[key] or not (names[key] in parents or names[key].strip("_").lower() == _BACKGROUND):
            id_of_name.setdefault(names[key], key)
    if len({names[key] for key in uses}) < len(uses):
        for instance in instances:
            instance["category_id"] = id_of_name[names[instance["category_id"]]]

    single = {instance["category_id"] for instance in instances if not instance["iscrowd"]}
    for name, key in id_of_name.items():
        if uses[key] and key not in single:
            remedy = "Crowds are neither trained on nor scored; set iscrowd to 0 on single objects."
            problems.warn("classes whose every annotation is a crowd", repr(name), remedy)
    return {key: name for name, key in id_of_name.items()}
