"""Write a run's `report.html`, which embeds its pictures, and the same pictures as PNG files."""

from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure
from PIL import Image

from swin_det.data.media.bit_depth import ValueRange
from swin_det.errors import printable
from swin_det.evaluation.coco import Evaluation
from swin_det.evaluation.error_types import Breakdown
from swin_det.evaluation.matches import MATCH_IOU, Mistakes, find_mistakes
from swin_det.evaluation.tables import class_table, error_table, score_tables
from swin_det.files import replacing
from swin_det.reporting import charts
from swin_det.reporting.overlay import draw_records, drawable

REPORT, PICTURE_FOLDER = "report.html", "report"
BATCHES = f"{PICTURE_FOLDER}/batches.png"
_WORST, _TYPICAL, _IMAGE_SIDE = 4, 4, 520


def write_report(
    work_dir: Path,
    title: str,
    notes: Sequence[str],
    metrics: Mapping[str, float | None],
    curves: Mapping[str, charts.Curves],
    evaluation: Evaluation | None,
    summary: Sequence[str],
    value_range: ValueRange | None = None,
    breakdown: Breakdown | None = None,
) -> None:
    """`curves` has the run's "losses" and "scores", either of which may be empty. `summary` leads
    the page, and `notes` follow it. With `value_range`, pictures show what the model saw."""
    (work_dir / PICTURE_FOLDER).mkdir(exist_ok=True)
    templates = Environment(loader=PackageLoader("swin_det.reporting", ""), autoescape=True)
    templates.filters.update(printable=printable, png=partial(_png, work_dir / PICTURE_FOLDER))
    page = dict(title=title, notes=notes, tables=score_tables(metrics), charts=charts, **curves)
    page |= dict(summary=summary, errors=breakdown and error_table(breakdown))
    if curves["losses"] and (work_dir / BATCHES).exists():
        page["batches"] = b64encode((work_dir / BATCHES).read_bytes()).decode()
    details = {} if evaluation is None else _details(evaluation, value_range)
    with replacing(work_dir / REPORT) as file:
        file.write(templates.get_template("report.html.jinja").render(page | details).encode())


def _details(evaluation: Evaluation, value_range: ValueRange | None) -> dict[str, Any]:
    mistakes = find_mistakes(evaluation)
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
