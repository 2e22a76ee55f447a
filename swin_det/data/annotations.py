"""Read a COCO annotation file, for training and scoring alike."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from math import isfinite
from pathlib import Path
from typing import Any

from pycocotools import mask as rle

from swin_det.errors import InputError, some_of

Record = dict[str, Any]


@dataclass(frozen=True)
class Annotations:
    path: Path
    images: list[Record]
    instances: list[Record]  # numbered from 1; the file's own id is under "source_id"
    categories: dict[int, str]  # id to name; names are distinct

    @property
    def classes(self) -> tuple[str, ...]:
        """The names in order of id, as COCO-trained models number them."""
        return tuple(name for _, name in sorted(self.categories.items()))

    def category_ids(self, classes: Sequence[str]) -> list[int]:
        """This file's id for each class; one that it lacks gets an unused id."""
        ids = {name: category for category, name in self.categories.items()}
        unused = count(max(self.categories) + 1)
        return [ids[name] if name in ids else next(unused) for name in classes]


def refuse_problems(path: Path, problems: Mapping[str, Sequence[object]]) -> None:
    """Raise one error for all the problems, which map a kind to the records that have it."""
    if lines := [f"  {kind}: {some_of(items)}" for kind, items in problems.items() if items]:
        raise InputError("\n".join([f"{path} cannot be used until these are mended.", *lines]))


def read_annotations(path: Path) -> Annotations:
    contents = _read_json(path)
    problems: dict[str, list[object]] = defaultdict(list)

    def valid(section: str, rules: Mapping[str, tuple[Callable[[Any], bool], str]]) -> list[Record]:
        records = []
        for position, record in enumerate(contents[section]):
            broken = [field for field, (holds, _) in rules.items() if not holds(record.get(field))]
            for field in broken:
                label = f"id {record['id']!r}" if "id" in record else f"position {position}"
                problems[f"{section} whose {field!r} is not {rules[field][1]}"].append(label)
            if not broken:
                records.append(record)
        return records

    whole_id, side = (_is_whole, "a whole number"), (_is_side, "a whole number above 0")
    images = valid(
        "images", dict(id=whole_id, file_name=(_is_text, "text"), width=side, height=side)
    )
    categories = valid("categories", dict(id=whole_id, name=(_is_text, "text")))
    for section, records in (("images", images), ("categories", categories)):
        uses = Counter(record["id"] for record in records)
        problems[f"ids that several {section} share"] = [key for key, n in uses.items() if n > 1]
    refuse_problems(path, problems)  # each of these would echo in many annotations

    for image in images:
        image.update({field: int(image[field]) for field in ("id", "width", "height")})
        image["file_name"] = image["file_name"].replace("\\", "/")
    image_of = {image["id"]: image for image in images}
    # Categories of one name are one class, under the first of their ids.
    id_of_name: dict[str, int] = {}
    merged = {c["id"]: id_of_name.setdefault(c["name"].strip(), int(c["id"])) for c in categories}

    instances = valid(
        "annotations",
        dict(
            image_id=(lambda key: _is_whole(key) and key in image_of, "the id of an image"),
            category_id=(lambda key: _is_whole(key) and key in merged, "the id of a category"),
            bbox=(_is_box, "[x, y, width, height], with no negative side"),
            segmentation=(_is_mask_or_absent, "polygons of three points or more, or RLE"),
            iscrowd=(lambda flag: flag in (None, 0, 1), "0 or 1"),
        ),
    )
    for number, instance in enumerate(instances, start=1):
        image = image_of[instance["image_id"]]
        instance.update(
            source_id=instance.get("id", number),
            id=number,  # pycocotools takes id 0 for "unmatched", and needs each to be distinct
            image_id=image["id"],
            category_id=merged[instance["category_id"]],
            iscrowd=int(instance.get("iscrowd") or 0),
        )
        mask = instance.get("segmentation")
        if isinstance(mask, dict) and mask["size"] != [image["height"], image["width"]]:
            problems["annotations whose RLE is not of their image's size"].append(
                f"id {instance['source_id']!r}"
            )
        elif not (_is_number(instance.get("area")) and instance["area"] > 0):
            instance["area"] = _area(instance, image)
    refuse_problems(path, problems)
    return Annotations(path, images, instances, {key: name for name, key in id_of_name.items()})


def _read_json(path: Path) -> dict[str, list[Record]]:
    try:
        contents = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON in UTF-8 ({error}). Export it again.") from error
    if not isinstance(contents, dict):
        raise InputError(f"{path} is not a COCO annotation file: it is not a JSON object.")
    contents.setdefault("annotations", [])  # COCO's test-dev files have none
    for section in ("images", "categories", "annotations"):
        records = contents.get(section)
        is_list = isinstance(records, list) and all(isinstance(item, dict) for item in records)
        if not is_list or not (records or section == "annotations"):
            raise InputError(f"{path} is not a COCO annotation file: it has no list of {section}.")
    return contents


def _area(instance: Record, image: Record) -> float:
    mask = instance.get("segmentation")
    if not mask:
        return float(instance["bbox"][2] * instance["bbox"][3])
    if isinstance(mask, list):
        mask = rle.merge(rle.frPyObjects(mask, image["height"], image["width"]))
    elif isinstance(mask["counts"], list):
        mask = rle.frPyObjects(mask, image["height"], image["width"])
    return float(rle.area(mask))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and isfinite(value)


def _are_numbers(values: Any) -> bool:
    try:
        return isinstance(values, list) and isfinite(sum(values))  # quick on millions of points
    except TypeError:
        return False


def _is_whole(value: Any) -> bool:
    return _is_number(value) and value == int(value)


def _is_side(value: Any) -> bool:
    return _is_whole(value) and value > 0


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value.strip() != ""


def _is_box(value: Any) -> bool:
    return _are_numbers(value) and len(value) == 4 and min(value[2:]) >= 0


def _is_mask_or_absent(value: Any) -> bool:
    if isinstance(value, dict):
        counts = value.get("counts")
        return _are_numbers(value.get("size")) and (_is_text(counts) or _are_numbers(counts))
    if isinstance(value, list):
        return all(_are_numbers(part) and len(part) >= 6 and len(part) % 2 == 0 for part in value)
    return value is None
