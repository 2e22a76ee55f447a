"""Count what a data set holds, and list its problems."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from swin_det.constants import COCO_MAX_DETECTIONS
from swin_det.data.geometry.masks import AREA_RANGES
from swin_det.data.labels.annotations import Annotations, inspect_annotations, without_collection
from swin_det.data.labels.copies import Entry, entries_of, too_alike
from swin_det.data.labels.formats import role_of_file
from swin_det.data.labels.holdout import hold_out
from swin_det.data.labels.image_records import Leniency
from swin_det.data.labels.overlap import absent_classes
from swin_det.data.labels.problems import Problem, Problems
from swin_det.data.labels.source import DataSource
from swin_det.data.labels.splits import alike_class_names
from swin_det.data.media.images import ImageError, find_range
from swin_det.errors import InputError, printable

_USUAL_SIZE = (1333, 800)
_FEW_PIXELS = 12
_SMALL, _MEDIUM = 32**2, 96**2


@dataclass
class FileSummary:
    file: str
    photos: str  # the image folder, under the name that `check --json` gives it
    images: int
    empty_images: int
    instances: int
    masks: int
    crowds: int
    classes: dict[str, int]
    sizes: dict[str, dict[str, int]]  # by class, then small, medium and large
    problems: list[Problem]
    notes: list[str]
    account: str = ""  # of the whole folder; the first file has it


@without_collection()
def check(source: DataSource) -> list[tuple[Annotations, FileSummary]]:
    """Check each label file of the source. Errors are listed, not raised."""
    locations = [source.location(file) for file in source.annotation_files()]
    checked = []
    for file, image_folder, *_ in locations:
        try:
            labels = inspect_annotations(file, image_folder, Leniency(source.skip_missing))
        except InputError as error:
            if len(locations) == 1:
                raise
            problems = Problems(file)
            problems.error("files that cannot be read", str(error).rstrip("."), "")
            labels = Annotations(file, [], [], {}, {}, problems.found())
        checked.append((labels, _summarise(labels, image_folder)))

    files, first = [labels for labels, _ in checked], checked[0][1]
    (account,) = source.accounts(files)
    first.account = account.line
    first.notes += [*account.notes, *map(printable, source.found.notes)]
    first.problems += account.problems + alike_class_names(files)
    training = [labels for labels in files if role_of_file(labels.path) == "train"]
    trained_on = [entry for labels in training for entry in entries_of(labels, "train")]
    for labels, summary in checked:
        if training and role_of_file(labels.path) in ("val", "test") and labels.instances:
            summary.problems += _shared_pictures(trained_on, labels) + absent_classes(
                training, [labels]
            )
        elif len(checked) == 1 and role_of_file(labels.path) != "val":
            summary.notes.extend(_hold_out_notes(labels))
    return checked


def _shared_pictures(training: list[Entry], scored: Annotations) -> list[Problem]:
    problems = Problems(scored.path)
    for entry, other in too_alike(training, entries_of(scored, "val")).items():
        item = f"{other.image.file_name!r} (there {entry.image.file_name!r})"
        kind = "images that are in the training data too, or are the next frame"
        problems.warn(kind, item, "Training leaves its own copies out.")
    return problems.found()


def _hold_out_notes(labels: Annotations) -> list[str]:
    ids = {entry.image.id for entry in hold_out(entries_of(labels, "train"), {})}
    others = {image.id for image in labels.images} - ids
    warnings = absent_classes([labels.only(others)], [labels.only(ids)]) if ids else []
    return [f"With a fifth held out, there would be {warning}" for warning in warnings]


def _summarise(labels: Annotations, image_folder: Path) -> FileSummary:
    sizes = {name: dict.fromkeys(AREA_RANGES, 0) for name in labels.classes}
    for item in labels.instances:
        size = "small" if item.area < _SMALL else "medium" if item.area < _MEDIUM else "large"
        sizes[labels.categories[item.category_id]][size] += 1
    per_image = Counter(item.image_id for item in labels.instances)
    masks = sum(1 for item in labels.instances if item.segmentation) if labels.has_masks else 0

    notes = [
        f"The category {name!r} is not a class: it is an unused parent or background category."
        for name in dict.fromkeys(labels.all_categories.values())
        if name not in sizes
    ]
    notes += labels.notes
    if note := small_objects_note(labels, _USUAL_SIZE):
        notes.append(note)
    problems = Problems(labels.path)
    try:
        if value_range := find_range(labels.images):
            notes.append(
                "Images have over 8 bits, with values from {:g} to {:g} apart from outliers. "
                "Training scales them by the training set's range.".format(*value_range)
            )
    except ImageError as error:
        problems.error("images that are corrupt", str(error).rstrip("."), "")
    if cut := sum(1 for image in labels.images if image.has_clipped_boxes):
        notes.append(f"Boxes cross the edge of {cut} images, and are clipped to it.")
    if predicted := sum(image.is_predicted for image in labels.images):
        notes.append(
            f"{predicted} images have unedited predictions, which are trained on and never scored."
        )
    if labels.instances and not masks:
        notes.append("There are no masks: a mask config will train and score boxes alone.")
    if crowded := sum(count > COCO_MAX_DETECTIONS for count in per_image.values()):
        notes.append(
            f"{crowded} images have over {COCO_MAX_DETECTIONS} objects. `train --data` raises "
            "--max-detections to fit."
        )
    return FileSummary(
        file=str(labels.path),
        photos=str(image_folder),
        images=len(labels.images),
        empty_images=len(labels.images) - len(per_image),
        instances=len(labels.instances),
        masks=masks,
        crowds=sum(item.iscrowd for item in labels.instances),
        classes={name: sum(counts.values()) for name, counts in sizes.items()},
        sizes=sizes,
        problems=labels.problems + problems.found(),
        notes=notes,
    )


def small_objects_note(labels: Annotations, size: tuple[int, int]) -> str | None:
    """Suggest tiles, if shrinking the images to within `size` leaves little of most objects."""
    scales = {}
    for image in labels.images:
        if min(sides := (image.width, image.height)):
            scales[image.id] = min(max(size) / max(sides), min(size) / min(sides))
    small = 0
    for item in labels.instances:
        scale = scales.get(item.image_id, 1)
        small += scale <= 0.5 and (item.bbox[2] * item.bbox[3]) ** 0.5 * scale < _FEW_PIXELS
    if 2 * small <= len(labels.instances):
        return None
    return (
        f"{small} of {len(labels.instances)} objects would be under {_FEW_PIXELS} pixels across at "
        f"the training size of {max(size)}x{min(size)}. "
        f"Train at their own scale with --tile {min(size)}."
    )
