"""Count what a data set holds, and list its problems."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from random import Random

from swin_det.data.annotations import Annotations, inspect_annotations
from swin_det.data.layouts import DataSource
from swin_det.data.photos import PhotoError
from swin_det.data.problems import Problem, Problems
from swin_det.errors import InputError
from swin_det.pictures.overlay import draw_records
from swin_det.scoring.coco import SIZES
from swin_det.workflows.config import blaming

_SMALL, _MEDIUM = 32**2, 96**2
_MOST_SCORED = 100
_SAMPLES, _SAMPLE_SIDE = 12, 1024


@dataclass(frozen=True)
class FileSummary:
    file: str
    photos: str
    images: int
    empty_images: int
    instances: int
    masks: int
    crowds: int
    classes: dict[str, int]
    sizes: dict[str, dict[str, int]]  # by class, then small, medium and large
    problems: list[Problem]
    notes: list[str]


def check(
    data: str | Path, images: str | Path | None = None, draw: str | Path | None = None
) -> list[FileSummary]:
    """Check one annotation file, or each in a folder. `draw` is a folder for sample pictures."""
    source = DataSource(data, images=images)
    splits = [source.split(file) for file in source.annotation_files()]
    summaries = []
    for number, split in enumerate(splits, start=1):
        try:
            labels = inspect_annotations(split.annotations, split.photos)
        except InputError as error:
            if len(splits) == 1:
                raise
            problems = Problems(split.annotations)
            problems.error("files that cannot be read", str(error).rstrip("."), "")
            labels = Annotations(split.annotations, [], [], {}, {}, problems.found())
        summaries.append(_summarise(labels, split.photos))
        if draw is not None:
            _draw_samples(
                labels, Path(draw), f"{number}_{split.photos.name}", summaries[-1].problems
            )
    return summaries


def _summarise(labels: Annotations, photos: Path) -> FileSummary:
    sizes = {name: dict.fromkeys(SIZES, 0) for name in labels.classes}
    for item in labels.instances:
        size = "small" if item["area"] < _SMALL else "medium" if item["area"] < _MEDIUM else "large"
        sizes[labels.categories[item["category_id"]]][size] += 1
    in_photo = Counter(item["image_id"] for item in labels.instances)
    masks = sum(1 for item in labels.instances if item["segmentation"])

    notes = [
        f"The category {name!r} is no class: it is unused, and heads others or is the background."
        for name in dict.fromkeys(labels.all_categories.values())
        if name not in sizes
    ]
    if cut := sum(1 for image in labels.images if image.get("labels_were_cut")):
        notes.append(f"Boxes cross the edge of {cut} photos, and are cut there.")
    if labels.instances and not masks:
        notes.append("There are no masks: a mask config will train and score boxes alone.")
    if crowded := sum(count > _MOST_SCORED for count in in_photo.values()):
        notes.append(
            f"{crowded} photos have over {_MOST_SCORED} objects. The configs detect that many at "
            "most (model.test_cfg.rcnn.max_per_img), and COCO AP counts that many of a class."
        )
    return FileSummary(
        file=str(labels.path),
        photos=str(photos),
        images=len(labels.images),
        empty_images=len(labels.images) - len(in_photo),
        instances=len(labels.instances),
        masks=masks,
        crowds=sum(item["iscrowd"] for item in labels.instances),
        classes={name: sum(counts.values()) for name, counts in sizes.items()},
        sizes=sizes,
        problems=list(labels.problems),
        notes=notes,
    )


def _draw_samples(labels: Annotations, folder: Path, prefix: str, problems: list[Problem]) -> None:
    """Photos with an EXIF rotation come first, as their labels are the likeliest to be off."""
    by_image = labels.by_image()
    images = [image for image in labels.images if "path" in image]
    Random(0).shuffle(images)
    images.sort(key=lambda image: (not by_image[image["id"]], "as_stored" not in image))
    corrupt = Problems(labels.path)
    for number, image in enumerate(images[:_SAMPLES], start=1):
        try:
            picture = draw_records(
                labels, labels.classes, image, [by_image[image["id"]]], _SAMPLE_SIDE
            )
        except PhotoError as error:
            corrupt.error(
                "photos that are corrupt",
                f"{image['file_name']!r}: {error.reason}",
                "Replace them.",
            )
            continue
        with blaming(f"Cannot write to {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            picture.save(folder / f"{prefix}_{number:02}_{Path(image['path']).stem[:50]}.jpg")
    problems += corrupt.found()
