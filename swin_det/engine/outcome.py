"""What `train` and `test` leave in their folder, and say, once the images have been scored."""

from collections.abc import Sequence
from pathlib import Path

from mmengine.config import Config

from swin_det.config.image_size import test_scale
from swin_det.config.settings import Origin, settings_of
from swin_det.constants import DETECTIONS, MISTAKES, SCORES
from swin_det.engine.cost import count_parameters, summarize
from swin_det.engine.runner import SwinDetRunner
from swin_det.errors import some_of
from swin_det.evaluation.bootstrap import resample
from swin_det.evaluation.coco import BY_CLASS, KINDS, Evaluation
from swin_det.evaluation.error_types import Breakdown, break_down
from swin_det.evaluation.score_card import Cost, ScoreCard
from swin_det.evaluation.tables import interval_text
from swin_det.files import writing_to
from swin_det.reporting.detection_files import write_detections, write_mistakes, write_submission


class Outcome(dict[str, float | None]):
    """A run's metrics."""

    summary: Sequence[str] = ()  # the lines that its command ends with


def save_results(
    runner: SwinDetRunner, evaluation: Evaluation, origin: Origin
) -> tuple[list[str], Breakdown | None]:
    """Write the detections, the mistakes and the scores. Return what to tell the user of them, and
    the mistakes for the report. Call in the first process."""
    folder, breakdown = Path(runner.work_dir), break_down(evaluation)
    with writing_to(folder):  # an earlier run's must not pass for this one's
        for name in (MISTAKES, SCORES):
            (folder / name).unlink(missing_ok=True)
    write_detections(evaluation, folder / DETECTIONS)
    if not evaluation.truth.instances:
        return [] if runner.spec.trains else _submit(evaluation, folder), None

    lines = []
    if (card := _score_card(runner, evaluation, origin)).resampled.ap:
        card.write(folder / SCORES)
        figures = [
            f"{KINDS[kind].lower()} AP {ap.value:.3f} {interval_text(ap.interval)}"
            for kind, ap in card.resampled.ap.items()
        ]
        images = len(evaluation.truth.images)
        lines.append(f"With 95% intervals over its {images} images: {', '.join(figures)}.")
    if breakdown is not None:
        write_mistakes(evaluation, breakdown.errors, folder / MISTAKES)
        lines.append(f"The mistakes, with the most confident first, are in {folder / MISTAKES}")
    return lines, breakdown


def _submit(evaluation: Evaluation, folder: Path) -> list[str]:
    truth = evaluation.truth
    lines = [
        f"{truth.path} has no annotations, so nothing is scored.",
        f"{len(evaluation.detections)} detections in {len(truth.images)} images are in "
        f"{folder / DETECTIONS}",
        *(f"For the evaluation server: {path}" for path in write_submission(evaluation, folder)),
    ]
    unlisted = [name for key, name in evaluation.class_of_id.items() if key not in truth.categories]
    if unlisted:
        names = some_of(map(repr, unlisted))
        lines.append(f"The server's files leave out {names}, for which the labels have no id.")
    return lines


def _score_card(runner: SwinDetRunner, evaluation: Evaluation, origin: Origin) -> ScoreCard:
    truth, metrics = evaluation.truth, evaluation.metrics
    return ScoreCard(
        data=f"{len(truth.images)} images of {truth.path}",
        resampled=resample(evaluation),
        class_ap={
            kind: {name: metrics[f"{kind}_{BY_CLASS}{name}"] for name in evaluation.classes}
            for kind in evaluation.rankings
        },
        seed=origin.seed,
        settings=settings_of(origin, runner.cfg, runner.spec),
        cost=_cost(runner, runner.cfg),
    )


def _cost(runner: SwinDetRunner, cfg: Config) -> Cost:
    try:
        summary = summarize(cfg, test_scale(cfg))
        return Cost(summary.parameters, summary.multiply_adds)
    except Exception as error:  # a custom part may fail in any way, and the run is done
        runner.logger.info(f"The multiply-adds are not counted: {error}")
        return Cost(count_parameters(runner.model), None)
