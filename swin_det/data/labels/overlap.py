"""What makes validation scores mislead: images that were trained on, and absent classes."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from hashlib import sha256

from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.holdout import source_name
from swin_det.data.labels.problems import Problem, Problems
from swin_det.data.media.images import ImageRecord
from swin_det.errors import InputError, some_of


def compare_splits(training: Sequence[Annotations], scored: Sequence[Annotations]) -> list[Problem]:
    """Return warnings, each under the name of the scored file."""
    if not training:
        return []
    trained_on = [image for each in training for image in each.images if image.path]
    classes = dict.fromkeys(name for each in training for name in labelled_classes(each))
    warnings = []
    for labels in scored:
        problems = Problems(labels.path)
        for image, twin in _twins(trained_on, [i for i in labels.images if i.path]):
            item = f"{image.file_name!r} (there {twin.file_name!r})"
            remedy = "They flatter the scores; remove them from one of the two."
            problems.warn("images that are in the training data too", item, remedy)
        present = labelled_classes(labels)
        for name in (name for name in classes if name not in present):
            remedy = "The scores say nothing of them; label more images."
            problems.warn("classes with no validation image", repr(name), remedy)
        warnings += problems.found()
    return warnings


def labelled_classes(labels: Annotations) -> list[str]:
    used = {item.category_id for item in labels.instances if not item.iscrowd}
    return [name for key, name in labels.categories.items() if key in used]


def unknown_classes(labels: Annotations, classes: Sequence[str]) -> str:
    """List the labelled classes that a model lacks, and refuse a model that lacks them all."""
    used = {item.category_id for item in labels.instances}
    unknown = sorted(
        labels.categories[key] for key in used.difference(labels.category_ids(classes))
    )
    names = some_of(map(repr, unknown))
    if unknown and len(unknown) == len(used):
        raise InputError(
            f"{labels.path} labels {names}, but the model's classes are "
            f"{some_of(map(repr, classes))}. Use data with the same class names."
        )
    return names


def digest_of(image: ImageRecord) -> str:
    with open(image.path, "rb", buffering=0) as file:  # noqa: PTH123 (many times faster)
        return sha256(file.read()).hexdigest()


def _twins(
    training: list[ImageRecord], scored: list[ImageRecord]
) -> Iterator[tuple[ImageRecord, ImageRecord]]:
    """Files of the same bytes, and Roboflow's augmented copies of one image."""

    def shape(image: ImageRecord) -> tuple[int, int, int]:
        return image.width, image.height, os.path.getsize(image.path)  # noqa: PTH202 (many times faster)

    @cache
    def by_digest(key: tuple[int, int, int]) -> dict[str, ImageRecord]:
        return {digest_of(image): image for image in by_shape[key]}

    by_shape = defaultdict(list)  # so that only files of equal size are read
    for image in training:
        by_shape[shape(image)].append(image)
    copies = {source_name(image): image for image in training if ".rf." in image.file_name}
    for image in scored:
        twin = copies.get(source_name(image)) if ".rf." in image.file_name else None
        if twin is None and (key := shape(image)) in by_shape:
            twin = by_digest(key).get(digest_of(image))
        if twin is not None:
            yield image, twin
