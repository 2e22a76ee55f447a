"""Where `test` reads and writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from swin_det.constants import DEFAULT_SCORE
from swin_det.data.labels.source import Source
from swin_det.evaluation.coco import Evaluation
from swin_det.files import writing_to
from swin_det.inference.labelled import Scoring
from swin_det.log import Notes, logger
from swin_det.reporting.results import Outcome, Results
from swin_det.reporting.samples import draw_every_image
from swin_det.work_folder import WorkFolder


class Places(NamedTuple):
    source: Source
    work_dir: Path | None
    show_dir: Path | None
    out: Path | None

    def folder_for(self, weights: str | Path, root: str | Path | None = None) -> WorkFolder:
        """Return the folder for the results. `root` is a config's own work folder."""
        if self.work_dir is None:
            folder = WorkFolder.default_for_test(weights, Path(root or "work_dirs").expanduser())
            self.source.keep_out(folder.path)
            return folder
        folder = WorkFolder(self.work_dir).test_folder
        if folder.path != self.work_dir:
            logger.warning(
                f"{self.work_dir} holds a training run, so the results go to {folder.path}."
            )
        return folder

    def make_show_dir(self) -> None:
        """Do so before the work, which would otherwise be in vain for a bad path."""
        if self.show_dir:
            with writing_to(self.show_dir):
                self.show_dir.mkdir(parents=True, exist_ok=True)

    def score(self, scoring: Scoring, notes: Notes) -> Evaluation:
        """Tell the notes so far, and run."""
        self.make_show_dir()
        notes += scoring.notes
        notes.log()
        (evaluation := scoring.run()).notes.log()
        return evaluation

    def write(self, results: Results, folder: WorkFolder, opening: Sequence[str] = ()) -> Outcome:
        outcome = results.write(folder, opening)
        if self.show_dir and results.evaluation:
            draw_every_image(results.evaluation, self.show_dir, DEFAULT_SCORE, results.value_range)
        return outcome
