"""Where the classes of a model, of its training data and of the scored data differ."""

from collections.abc import Sequence

from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.problems import Problem, Problems
from swin_det.errors import InputError, some_of


def absent_classes(training: Sequence[Annotations], scored: Sequence[Annotations]) -> list[Problem]:
    """Return warnings, each under the name of the scored file."""
    classes = dict.fromkeys(name for each in training for name in labelled_classes(each))
    warnings = []
    for labels in scored:
        problems = Problems(labels.path)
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
