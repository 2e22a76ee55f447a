"""Detections as labels that a labelling tool imports. Each writer lists every image."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from swin_det.data.geometry.masks import outline_of
from swin_det.data.geometry.objects import Annotation
from swin_det.data.geometry.outlines import joined
from swin_det.data.labels.annotations import inspect_annotations
from swin_det.data.labels.copies import entries_of
from swin_det.data.labels.formats import marks
from swin_det.data.labels.formats.folders import selected
from swin_det.data.labels.holdout import hold_out
from swin_det.data.values import Id, Record
from swin_det.files import replacing
from swin_det.reporting.text_formats import csv_table


class Labelled(NamedTuple):
    name: str  # of its copy in the data set
    source: str  # its name among the inputs
    frame: int | None
    width: int
    height: int
    objects: list[Annotation]  # each `category_id` is an index into the classes


class Writer:
    """`path` is a new folder, or a file if the format keeps no images."""

    NAME: str
    IMAGES: str | None = "images"  # the folder for their copies

    def __init__(self, path: Path, classes: Sequence[str], category_ids: Sequence[Id]) -> None:
        self.path, self._classes = path, classes
        # Other tools need numbers, and CVAT reads 0 as no label.
        are_usable = all(isinstance(key, int) and key > 0 for key in category_ids)
        self._ids = category_ids if are_usable else range(1, len(classes) + 1)
        self._images: list[Record] = []
        self._records: list[Any] = []

    def add(self, image: Labelled) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        return None

    def _write(self, name: str, text: str) -> None:
        with replacing(self.path / name, is_durable=False) as file:
            file.write(text.encode("utf-8", "backslashreplace"))


class CocoWriter(Writer):
    """In CVAT's layout."""

    NAME = "coco"

    def add(self, image: Labelled) -> None:
        key, size = len(self._images) + 1, dict(width=image.width, height=image.height)
        first = len(self._records)
        for item in image.objects:
            ids = dict(
                id=len(self._records) + 1,
                image_id=key,
                category_id=self._ids[int(item.category_id)],
            )
            polygons = [each.ravel().tolist() for each in _rounded(_polygons(item))]
            area = item.area or round(item.bbox[2] * item.bbox[3], 2)
            shape = dict(bbox=item.bbox, segmentation=polygons, area=area, iscrowd=0)
            self._records.append(ids | shape | dict(score=item.score))
        mark = {marks.KEY: marks.mark_of_records(self._records[first:])}
        self._images.append(dict(id=key, file_name=image.name, **size, **mark))

    def finish(self) -> None:
        names = [
            dict(id=key, name=name) for key, name in zip(self._ids, self._classes, strict=True)
        ]
        contents = dict(info={}, images=self._images, categories=names, annotations=self._records)
        self._write("annotations/instances_default.json", json.dumps(contents))


class YoloWriter(Writer):
    NAME = "yolo"

    def add(self, image: Labelled) -> None:
        lines = []
        for item in image.objects:
            x, y, width, height = item.bbox
            points = np.array([[x + width / 2, y + height / 2], [width, height]])
            if item.segmentation is not None:  # Ultralytics misreads a file that mixes in boxes
                points = joined(_polygons(item) or [np.reshape(outline_of(item.bbox), (4, 2))])
            normalised = (points / (image.width, image.height)).clip(0, 1).ravel()
            lines.append(f"{item.category_id} {' '.join(f'{n:.6f}' for n in normalised)}\n")
        name, text = f"{Path(image.name).stem}.txt", "".join(lines)
        self._write(f"labels/{name}", text)
        self._records.append(marks.mark_of_text(name, text))

    def finish(self) -> None:
        """Other trainers need a validation split, so a fifth is held out as `train` would."""
        self._write_settings(train="images")
        entries = entries_of(
            inspect_annotations(selected(self.path / "data.yaml", "train")), "train"
        )
        held_out = hold_out(entries, {})
        sides = dict(
            train=[e for e in entries if e not in held_out],
            val=[e for e in entries if e in held_out],
        )
        for side, each in sides.items():
            self._write(f"{side}.txt", "".join(f"./images/{e.image.file_name}\n" for e in each))
        self._write_settings(train="train.txt", val="val.txt" if held_out else None)
        self._write(marks.YOLO_MARKS, "".join(f"{mark}\n" for mark in self._records))

    def _write_settings(self, **splits: str | None) -> None:
        settings = dict(splits, nc=len(self._classes), names=[*self._classes])
        self._write("data.yaml", yaml.safe_dump(settings, sort_keys=False))


class LabelmeWriter(Writer):
    NAME, IMAGES = "labelme", "."

    def add(self, image: Labelled) -> None:
        shapes = []
        for number, item in enumerate(image.objects, start=1):
            parts = _polygons(item) or [np.reshape(item.bbox, (2, 2)).cumsum(0)]
            shape = dict(
                label=self._classes[int(item.category_id)],
                score=item.score,
                group_id=number if len(parts) > 1 else None,
                shape_type="polygon" if item.segmentation else "rectangle",
                flags={},
            )
            shapes += [shape | dict(points=part.tolist()) for part in _rounded(parts)]
        contents: Record = dict(version="5.0.1", flags={}, shapes=shapes, imagePath=image.name)
        contents |= dict(imageData=None, imageHeight=image.height, imageWidth=image.width)
        contents[marks.KEY] = marks.mark_of_records(shapes)
        self._write(f"{Path(image.name).stem}.json", json.dumps(contents))


class TableWriter(Writer):
    """A row for each object, and one for each image that has none."""

    NAME, IMAGES = "results.csv", None
    _HEADING = "file_name frame width height class score left top right bottom mask_area"

    def add(self, image: Labelled) -> None:
        start = [image.source, image.frame, image.width, image.height]
        for item in image.objects:
            corners = np.reshape(item.bbox, (2, 2)).cumsum(0).round(2).ravel().tolist()
            name = self._classes[int(item.category_id)]
            area = None if item.segmentation is None else item.area
            self._records.append([*start, name, item.score, *corners, area])
        if not image.objects:
            self._records.append([*start, *[None] * 7])

    def finish(self) -> None:
        text = csv_table([self._HEADING.split(), *self._records])
        self.path.write_text(text, "utf-8-sig", newline="\r\n")  # the mark is for Excel


WRITERS = dict(coco=CocoWriter, yolo=YoloWriter, labelme=LabelmeWriter, csv=TableWriter)


def _polygons(item: Annotation) -> list[np.ndarray]:
    """Return [corners, 2] for each part of its mask."""
    return [np.reshape(part, (-1, 2)) for part in item.segmentation or ()]


def _rounded(polygons: list[np.ndarray]) -> list[np.ndarray]:
    return [each.round(2) for each in polygons]
