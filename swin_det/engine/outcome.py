"""What `train` and `test` leave in their folder, and say, once the images have been scored."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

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


class RunFacts(NamedTuple):
    """What `compare` shows of a run beside its scores."""

    seed: int | None
    settings: Mapping[str, Any]
    cost: Cost


def facts_of(runner: SwinDetRunner, origin: Origin) -> RunFacts:
    try:
        summary = summarize(runner.cfg, test_scale(runner.cfg))
        cost = Cost(summary.parameters, summary.multiply_adds)
    except Exception as error:  # a custom part may fail in any way, and the run is done
        runner.logger.info(f"The multiply-adds are not counted: {error}")
        cost = Cost(count_parameters(runner.model), None)
    return RunFacts(origin.seed, settings_of(origin, runner.cfg, runner.spec), cost)


def save_results(
    folder: Path, evaluation: Evaluation, facts: RunFacts, submits: bool = False
) -> tuple[list[str], Breakdown | None]:
    """Write the detections, the mistakes and the scores, or with `submits` and no labels, the files
    for an evaluation server. Return what to tell the user, and the mistakes for the report."""
    breakdown = break_down(evaluation)
    with writing_to(folder):  # an earlier run's must not pass for this one's
        for name in (MISTAKES, SCORES):
            (folder / name).unlink(missing_ok=True)
    write_detections(evaluation, folder / DETECTIONS)
    if not evaluation.truth.instances:
        return _submit(evaluation, folder) if submits else [], None

    lines = []
    if (card := _score_card(evaluation, facts)).resampled.ap:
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


def _score_card(evaluation: Evaluation, facts: RunFacts) -> ScoreCard:
    truth, metrics = evaluation.truth, evaluation.metrics
    return ScoreCard(
        data=f"{len(truth.images)} images of {truth.path}",
        resampled=resample(evaluation),
        class_ap={
            kind: {name: metrics[f"{kind}_{BY_CLASS}{name}"] for name in evaluation.classes}
            for kind in evaluation.rankings
        },
        **facts._asdict(),
    )
