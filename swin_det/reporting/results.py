"""What `train` and `test` leave in their folder, and say, once the images have been scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from swin_det.data.media.bit_depth import ValueRange
from swin_det.errors import some_of
from swin_det.evaluation.bootstrap import FEWEST_IMAGES
from swin_det.evaluation.coco import KINDS, Evaluation, Metrics
from swin_det.evaluation.error_types import break_down
from swin_det.evaluation.score_card import RunFacts, ScoreCard
from swin_det.evaluation.tables import Table, error_table, interval_text, score_tables
from swin_det.log import Notes
from swin_det.reporting.charts import Curves
from swin_det.reporting.detection_files import write_detections, write_mistakes, write_submission
from swin_det.reporting.report import write_report
from swin_det.work_folder import (
    BATCHES,
    DETECTIONS,
    MISTAKES,
    REPORT,
    SCORES,
    WorkFolder,
    write_metrics,
)


class Outcome(dict[str, float | None]):
    """A run's metrics."""

    summary: Sequence[str] = ()  # the lines that its command ends with


@dataclass(frozen=True)
class Results:
    title: str
    metrics: Metrics
    evaluation: Evaluation | None  # where COCO's own protocol scored them
    facts: RunFacts | None  # with an evaluation
    notes: Notes
    value_range: ValueRange | None = None
    curves: Mapping[str, Curves] = field(default_factory=dict)  # a run's "losses" and "scores"

    def write(
        self, folder: WorkFolder, opening: Sequence[str] = (), closing: Sequence[str] = ()
    ) -> Outcome:
        """Write all the files, or none. `opening` and `closing` frame the summary."""
        evaluation, notes, summary = self.evaluation, self.notes, list(opening)
        page: dict[str, Any] = dict(self.curves, title=self.title, summary=summary)
        if self.curves and (folder / BATCHES).exists():
            with Image.open(folder / BATCHES) as picture:
                page["batches"] = picture.copy()
        scored = evaluation if evaluation and evaluation.truth.instances else None
        with folder.new_results() as staging:
            if self.metrics:
                write_metrics(self.metrics, staging)
            if evaluation:
                notes = Notes(notes + evaluation.notes)
                write_detections(evaluation, staging / DETECTIONS)
            if scored:
                page["errors"] = self._write_scores(scored, staging, folder, summary)
            elif evaluation and not self.curves:
                summary += _submit(evaluation, staging, folder)
            summary += closing
            page["notes"] = [text for _, text in notes]
            page["tables"] = score_tables(self.metrics) if scored or not evaluation else []
            write_report(staging, page, scored, self.value_range)
        outcome = Outcome(self.metrics)
        outcome.summary = [f"The report is {folder / REPORT}", *summary]
        return outcome

    def _write_scores(
        self, evaluation: Evaluation, staging: Path, folder: WorkFolder, summary: list[str]
    ) -> Table | None:
        """Write the scores and the mistakes, add to `summary`, and return the mistakes by kind."""
        assert self.facts is not None
        if (card := ScoreCard.of(evaluation, self.facts)).resampled.ap:
            card.write(staging / SCORES)
            figures = [
                f"{KINDS[kind].lower()} AP {ap.value:.3f} {interval_text(ap.interval)}"
                for kind, ap in card.resampled.ap.items()
            ]
            images = len(evaluation.truth.images)
            summary.append(f"With 95% intervals over its {images} images: {', '.join(figures)}.")
            if card.resampled.labelled_images < FEWEST_IMAGES:
                summary.append(
                    f"Fewer than {FEWEST_IMAGES} labelled images say too little to narrow them."
                )
        if breakdown := break_down(evaluation):
            write_mistakes(evaluation, breakdown.errors, staging / MISTAKES)
            summary.append(
                f"The mistakes, with the most confident first, are in {folder / MISTAKES}"
            )
        summary.append(evaluation.mistakes.advice)
        return error_table(breakdown) if breakdown else None


def _submit(evaluation: Evaluation, staging: Path, folder: WorkFolder) -> list[str]:
    truth, names = evaluation.truth, write_submission(evaluation, staging)
    lines = [
        f"{truth.path} has no annotations, so nothing is scored.",
        f"{len(evaluation.detections)} detections in {len(truth.images)} images are in "
        f"{folder / DETECTIONS}",
        *(f"For the evaluation server: {folder / name}" for name in names),
    ]
    if unlisted := evaluation.classes[len(truth.classes) :]:
        listing = some_of(map(repr, unlisted))
        lines.append(f"The server's files leave out {listing}, for which the labels have no id.")
    return lines
