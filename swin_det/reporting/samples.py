"""Pictures of a data set's labels, alone or beside a model's detections."""

from pathlib import Path
from random import Random

from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.problems import Problem, Problems
from swin_det.data.media.bit_depth import ValueRange
from swin_det.data.media.drawn import DrawnFiles, save_drawn
from swin_det.data.media.images import ImageError
from swin_det.evaluation.coco import Evaluation
from swin_det.log import logger
from swin_det.reporting.overlay import draw_records

_SAMPLES, _SAMPLE_SIDE = 12, 1024


def draw_samples(labels: Annotations, folder: Path, prefix: str) -> list[Problem]:
    """Images with an EXIF rotation come first, as their labels are the likeliest to be off."""
    by_image = labels.by_image()
    images = [image for image in labels.images if image.path]
    Random(0).shuffle(images)
    images.sort(key=lambda image: (not by_image[image.id], not image.is_rotated))
    corrupt, files = Problems(labels.path), DrawnFiles()
    for number, image in enumerate(images[:_SAMPLES], start=1):
        objects = by_image[image.id]
        try:
            picture = draw_records(labels, labels.classes, image, objects, long_side=_SAMPLE_SIDE)
        except ImageError as error:
            item = f"{image.file_name!r}: {error.reason}"
            corrupt.error("images that are corrupt", item, "Replace them.")
            continue
        name = f"{prefix}_{number:02}_{Path(image.path).stem[:50]}.jpg"
        save_drawn(picture, files.place_for(folder / name))
    if files.spared:
        logger.info(files.describe_spared())
    return corrupt.found()


def draw_every_image(
    evaluation: Evaluation, folder: Path, min_score: float, value_range: ValueRange | None
) -> None:
    """Draw truth beside predictions, under the images' names, with a number where those repeat."""
    labels, taken, files = evaluation.truth.by_image(), set(), DrawnFiles()
    found = evaluation.by_image(min_score)
    for number, image in enumerate(evaluation.truth.images, start=1):
        path = Path(image.path)
        name = path.name if path.suffix.lower() in (".jpg", ".jpeg", ".png") else f"{path.name}.png"
        name = f"{number}_{name}" if name.casefold() in taken else name
        taken.add(name.casefold())
        objects = labels[image.id], found[image.id]
        picture = draw_records(
            evaluation.truth, evaluation.classes, image, *objects, value_range=value_range
        )
        save_drawn(picture, files.place_for(folder / name))
    if files.spared:
        logger.info(files.describe_spared())
