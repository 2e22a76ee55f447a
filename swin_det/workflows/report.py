"""Write a run's `report.html`, which holds its pictures, and the same pictures as PNG files."""

from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

from matplotlib.figure import Figure
from mmengine.dist import master_only
from mmengine.evaluator import Evaluator
from PIL import Image

from swin_det.data.values import Id, Record
from swin_det.errors import printable
from swin_det.pictures import charts
from swin_det.pictures.fonts import drawable
from swin_det.pictures.overlay import draw_records
from swin_det.plugin.metric import NamedCocoMetric
from swin_det.plugin.runner import SwinDetRunner
from swin_det.scoring.coco import Evaluation
from swin_det.scoring.matches import MATCH_IOU, Mistakes, find_mistakes
from swin_det.scoring.tables import Table, score_tables
from swin_det.weights.checkpoint import replacing

REPORT, PICTURE_FOLDER = "report.html", "report"
_WORST, _TYPICAL, _PHOTO_SIDE = 4, 4, 520
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1080px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.6em; border-bottom: 1px solid #ccc }
img { max-width: 100% } .row { display: flex; flex-wrap: wrap; gap: 1em 2.5em; align-items: start }
.row img { width: 500px } figure { margin: 1em 0 } p, li, td, figcaption { overflow-wrap: anywhere }
table { border-collapse: collapse } tr { border-bottom: 1px solid #eee }
td, th { padding: 2px 10px; text-align: left; font-variant-numeric: tabular-nums }
td:nth-child(n+2) { overflow-wrap: normal }
"""


def evaluation_of(evaluator: Evaluator) -> Evaluation | None:
    return next((m.evaluation for m in evaluator.metrics if isinstance(m, NamedCocoMetric)), None)


@master_only
def write_report(
    runner: SwinDetRunner,
    evaluation: Evaluation | None,
    metrics: Mapping[str, float | None],
    notes: Sequence[str],
) -> None:
    folder = Path(runner.work_dir, PICTURE_FOLDER)
    folder.mkdir(exist_ok=True)
    title = _text(Path(runner.cfg.filename or "swin-det").stem)
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>',
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>',
        f"<h1>{title}</h1><ul>",
        *(f"<li>{_text(note)}</li>" for note in notes),
        "</ul>",
    ]
    if tables := score_tables(metrics):
        parts += ['<h2>Scores</h2><div class="row">', *map(_table, tables), "</div>"]
    if losses := runner.history.losses:
        parts += [
            '<h2>Training</h2><div class="row">',
            _picture(charts.loss_chart(losses), folder, "loss"),
        ]
        if scores := runner.history.scores:
            parts.append(_picture(charts.ap_chart(scores), folder, "ap"))
        parts.append("</div>")
    if evaluation is not None:
        mistakes = find_mistakes(evaluation)
        parts += [*_classes(evaluation, mistakes, folder), *_photos(evaluation, mistakes, folder)]
    with replacing(folder.with_name(REPORT)) as file:
        file.write("\n".join(parts).encode())
    runner.logger.info(f"Wrote {folder.with_name(REPORT)}")


@master_only
def draw_every_photo(evaluation: Evaluation, folder: Path, least_score: float) -> None:
    """Truth beside predictions, under the photos' names, with a number where those repeat."""
    labels, taken = evaluation.truth.by_image(), set()
    found = _by_image(evaluation, least_score)
    for number, image in enumerate(evaluation.truth.images, start=1):
        path = Path(image["path"])
        name = path.name if path.suffix.lower() in (".jpg", ".jpeg", ".png") else f"{path.name}.png"
        name = f"{number}_{name}" if name.casefold() in taken else name
        taken.add(name.casefold())
        panels = [labels[image["id"]], found[image["id"]]]
        draw_records(evaluation.truth, evaluation.classes, image, panels).save(folder / name)


def _classes(evaluation: Evaluation, mistakes: Mistakes, folder: Path) -> Iterator[str]:
    labels, classes = charts.commonest(mistakes.confusion), evaluation.classes
    if not labels:
        return
    yield f"<h2>Precision and recall by class, at IoU {MATCH_IOU}</h2>"
    if len(labels) == charts.MOST_CLASSES < len(classes):
        yield f"<p>The charts show the {len(labels)} commonest classes.</p>"
    shown_as = {drawable(name, label)[0]: name for label, name in enumerate(classes)}
    if key := [
        f"{short} is {name}" for short, name in shown_as.items() if short != printable(name)
    ]:
        yield f"<p>In the pictures, {_text('; '.join(key))}.</p>"
    yield _picture(charts.precision_recall_chart(evaluation, labels), folder, "precision_recall")
    yield "<h2>Confusion</h2>"
    why = ", which best balances misses and false finds (F1)" * bool(mistakes.confusion.trace())
    yield (
        f"<p>Boxes are paired at IoU {MATCH_IOU}. Here and below, detections count from a score of "
        f"{mistakes.threshold:.2f}{why}.</p>"
    )
    yield _picture(charts.confusion_chart(mistakes.confusion, classes, labels), folder, "confusion")


def _photos(evaluation: Evaluation, mistakes: Mistakes, folder: Path) -> Iterator[str]:
    labels, found = evaluation.truth.by_image(), _by_image(evaluation, mistakes.threshold)
    images = [
        i for i in evaluation.truth.images if "path" in i and (labels[i["id"]] or found[i["id"]])
    ]
    images.sort(key=lambda i: (-mistakes.by_image[i["id"]], mistakes.poorest_overlap[i["id"]]))
    worst = min(_WORST, (len(images) + 1) // 2)
    middle = max((len(images) - _TYPICAL) // 2, worst)
    for kind, chosen in (
        ("worst", images[:worst]),
        ("typical", images[middle : middle + _TYPICAL]),
    ):
        if chosen:
            yield f"<h2>{kind.title()} photos: truth (left) and predictions (right)</h2>"
        for number, image in enumerate(chosen, start=1):
            key = image["id"]
            panels = [labels[key], found[key]]
            picture = draw_records(evaluation.truth, evaluation.classes, image, panels, _PHOTO_SIDE)
            counts = f"labels: {len(labels[key])}, mistakes: {mistakes.by_image[key]}"
            caption = f"{image['file_name']} ({counts})"
            yield f"<figure>{_picture(picture, folder, f'{kind}_{number}')}"
            yield f"<figcaption>{_text(caption)}</figcaption></figure>"


def _by_image(evaluation: Evaluation, least_score: float) -> dict[Id, list[Record]]:
    found: dict[Id, list[Record]] = {image["id"]: [] for image in evaluation.truth.images}
    for item in evaluation.detections:
        if item["score"] >= least_score:
            found[item["image_id"]].append(item)
    return found


def _picture(picture: Figure | Image.Image, folder: Path, name: str) -> str:
    path = folder / f"{name}.png"
    if isinstance(picture, Figure):
        picture.savefig(path, dpi=100)
    else:
        picture.save(path)
    return f'<img alt="{name}" src="data:image/png;base64,{b64encode(path.read_bytes()).decode()}">'


def _table(table: Table) -> str:
    rows = (
        "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in row)
        for tag, row in zip(["th", *["td"] * len(table)], table, strict=False)
    )
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _text(text: str) -> str:
    return escape(printable(text))
