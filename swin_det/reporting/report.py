"""Write a run's `report.html`, which embeds its pictures, and the same pictures as PNG files."""

from base64 import b64encode
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure
from PIL import Image

from swin_det.data.media.bit_depth import ValueRange
from swin_det.errors import printable
from swin_det.evaluation.coco import Evaluation
from swin_det.evaluation.mistakes import MATCH_IOU, Mistakes
from swin_det.evaluation.tables import class_table
from swin_det.reporting import charts
from swin_det.reporting.overlay import draw_records, drawable
from swin_det.work_folder import PICTURES, REPORT

_WORST, _TYPICAL, _IMAGE_SIDE = 4, 4, 520


def write_report(
    folder: Path,
    page: Mapping[str, Any],
    evaluation: Evaluation | None,
    value_range: ValueRange | None,
) -> None:
    """Write the report. `page` has what the template shows apart from the evaluation's details.
    With `value_range`, pictures show what the model saw."""
    (folder / PICTURES).mkdir(exist_ok=True)
    templates = Environment(loader=PackageLoader("swin_det.reporting", ""), autoescape=True)
    templates.filters.update(printable=printable, png=partial(_png, folder / PICTURES))
    details = {} if evaluation is None else _details(evaluation, value_range)
    text = templates.get_template("report.html.jinja").render(page, charts=charts, **details)
    (folder / REPORT).write_bytes(text.encode())


def _details(evaluation: Evaluation, value_range: ValueRange | None) -> dict[str, Any]:
    mistakes = evaluation.mistakes
    shown_as = {drawable(name, label)[0]: name for label, name in enumerate(evaluation.classes)}
    return dict(
        evaluation=evaluation,
        mistakes=mistakes,
        iou=MATCH_IOU,
        by_class=class_table(evaluation, mistakes.confusion),
        labels=charts.most_frequent(mistakes.confusion),
        short_names=[f"{s} is {name}" for s, name in shown_as.items() if s != printable(name)],
        examples=_examples(evaluation, mistakes, value_range),
    )


def _examples(
    evaluation: Evaluation, mistakes: Mistakes, value_range: ValueRange | None
) -> Iterator[tuple[str, int, Any, str]]:
    """Yield the kind, the number within it, the picture and the caption of each."""
    labels, found = evaluation.truth.by_image(), evaluation.by_image(mistakes.threshold)
    images = {image.id: image for image in evaluation.truth.images if image.path}
    keys = [key for key in images if labels[key] or found[key]]
    keys.sort(key=lambda key: (-mistakes.by_image[key], mistakes.lowest_iou[key]))
    worst = min(_WORST, (len(keys) + 1) // 2)
    middle = max((len(keys) - _TYPICAL) // 2, worst)
    for kind, chosen in dict(worst=keys[:worst], typical=keys[middle:][:_TYPICAL]).items():
        for number, key in enumerate(chosen, start=1):
            image = images[key]
            picture = draw_records(
                evaluation.truth,
                evaluation.classes,
                image,
                labels[key],
                found[key],
                long_side=_IMAGE_SIDE,
                verdicts=mistakes.verdicts,
                value_range=value_range,
            )
            counts = f"labels: {len(labels[key])}, mistakes: {mistakes.by_image[key]}"
            yield kind, number, picture, f"{image.file_name} ({counts})"


def _png(folder: Path, picture: Figure | Image.Image, name: str) -> str:
    """Save the picture, and return it in base64."""
    path = folder / f"{name}.png"
    picture.savefig(path, dpi=100) if isinstance(picture, Figure) else picture.save(path)
    return b64encode(path.read_bytes()).decode()
