"""LVIS's rule for scoring. Each of its images is labelled for only some of the classes."""

from collections import Counter, defaultdict

from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations
from swin_det.errors import InputError

MAX_DETECTIONS = 300  # of all classes, in one image
FREQUENCIES = dict(r="rare", c="common", f="frequent")


def applies_to(truth: Annotations) -> bool:
    return bool(truth.instances) and any(i.absent_classes is not None for i in truth.images)


def describe_rule(limit: int) -> str:
    return (
        f"These labels are scored by LVIS's rule: an image's best {limit} detections count, if "
        "it was checked for their class."
    )


def counted(
    detections: list[Annotation], truth: Annotations, limit: int, scorer: str | None
) -> list[Annotation]:
    """Return each image's best detections, apart from those of classes that nobody looked for."""
    if scorer and any(image.partly_labelled for image in truth.images):
        raise InputError(f"--scorer {scorer} has only COCO's rule, and {truth.path} needs LVIS's.")
    labelled = {(item.image_id, item.category_id) for item in truth.instances}
    absent = {image.id: image.absent_classes for image in truth.images}
    kept, counts = [], Counter[object]()
    for item in sorted(detections, key=lambda item: -item.score):
        counts[item.image_id] += 1
        names = absent[item.image_id]
        is_absent = names is None or truth.categories.get(item.category_id) in names
        if counts[item.image_id] <= limit and (
            is_absent or (item.image_id, item.category_id) in labelled
        ):
            kept.append(item)
    return kept


def frequency_groups(truth: Annotations) -> dict[str, list[str]]:
    """Return the classes under each of the letters of `FREQUENCIES` that the labels use."""
    groups = defaultdict(list)
    for name, letter in truth.frequencies.items():
        if str(letter) in FREQUENCIES:
            groups[letter].append(name)
    return groups
