"""Runs side by side: their AP, and whether the differences are more than chance."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from swin_det.errors import InputError
from swin_det.evaluation.bootstrap import Estimate
from swin_det.evaluation.coco import KINDS
from swin_det.evaluation.score_card import ScoreCard
from swin_det.log import logger
from swin_det.work_folder import SCORES, TEST, WorkFolder, weights_digest


class Run(NamedTuple):
    name: str  # its folder, as the user gave it
    card: ScoreCard


@dataclass(frozen=True)
class Row:
    """One run, or several that differ only in their seed."""

    runs: tuple[Run, ...]

    @property
    def name(self) -> str:
        return ", ".join(run.name for run in self.runs)

    @property
    def card(self) -> ScoreCard:
        """The first run's, for what they all share."""
        return self.runs[0].card

    def ap(self, kind: str) -> Estimate | None:
        """Return the mean over the seeds, or None if this kind was not scored."""
        estimates = [run.card.resampled.ap[kind] for run in self._runs_with(kind)]
        return Estimate.mean_of(estimates) if estimates else None

    def deviation(self, kind: str) -> float | None:
        """Return the sample standard deviation of AP over the seeds."""
        values = [run.card.resampled.ap[kind].value for run in self._runs_with(kind)]
        return stdev(values) if len(values) > 1 else None

    def class_ap(self, kind: str) -> dict[str, float]:
        by_run = [run.card.class_ap[kind] for run in self._runs_with(kind)]
        names = dict.fromkeys(name for each in by_run for name in each)
        values = {name: [each.get(name) for each in by_run] for name in names}
        return {name: fmean(aps) for name, aps in values.items() if None not in aps}  # type: ignore[arg-type]

    def takes(self, run: Run) -> bool:
        seeds = [each.card.facts.seed for each in (*self.runs, run)]
        has_new_seed = None not in seeds and len(set(seeds)) == len(seeds)
        has_same_labels = run.card.resampled.labels == self.card.resampled.labels
        return (
            has_new_seed and has_same_labels and run.card.facts.settings == self.card.facts.settings
        )

    def _runs_with(self, kind: str) -> list[Run]:
        return [run for run in self.runs if kind in run.card.resampled.ap]


def compare(folders: Sequence[str | Path]) -> list[dict[str, Any]]:
    """Return a record for each run, or each group of seeds, as `compare --json` prints them."""
    runs = [
        Run(os.path.normpath(folder), _card_in(WorkFolder(Path(folder).expanduser())))
        for folder in folders
    ]
    _require_same_images(runs)
    rows: list[Row] = []
    for run in runs:
        index = next((index for index, row in enumerate(rows) if row.takes(run)), None)
        if index is None:
            rows.append(Row((run,)))
        else:
            rows[index] = Row((*rows[index].runs, run))
    differing = _differing([row.card.facts.settings for row in rows])
    return [_record(row, rows[0], differing) for row in rows]


def _differing(settings: list[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose values differ. Those of parts that some runs lack come last."""
    trained = [each for each in settings if any(map(_is_config_entry, each))]  # not exported files
    keys = []
    for key in dict.fromkeys(key for each in settings for key in each):
        first, *others = (
            each.get(key) for each in (trained if _is_config_entry(key) else settings)
        )
        if any(value != first for value in others):
            keys.append(key)
    return sorted(
        keys, key=lambda k: _is_config_entry(k) and any(k not in each for each in trained)
    )


def _is_config_entry(key: str) -> bool:
    return "." in key


def _record(row: Row, first: Row, settings: list[str]) -> dict[str, Any]:
    record: dict[str, Any] = dict(name=row.name, runs=[run.name for run in row.runs])
    record["seeds"] = [run.card.facts.seed for run in row.runs]
    for kind, title in KINDS.items():
        ap, first_ap = row.ap(kind), first.ap(kind)
        figures = dict(ap=ap and ap.value, interval=ap and ap.interval, sd=row.deviation(kind))
        if row is not first:
            difference = ap.minus(first_ap) if ap and first_ap else None
            figures["difference"] = difference and difference.value
            figures["difference_interval"] = difference and difference.interval
        record |= {f"{title.lower()}_{key}": value for key, value in figures.items()}
        record[f"{title.lower()}_ap_by_class"] = row.class_ap(kind)
    record["settings"] = {key: row.card.facts.settings.get(key) for key in settings}
    return record | row.card.facts.cost._asdict()


def _require_same_images(runs: list[Run]) -> None:
    first = runs[0]
    for run in runs[1:]:
        if run.card.resampled.images != first.card.resampled.images:
            raise InputError(
                f"{first.name} and {run.name} were scored on different images: {first.card.data}, "
                f"and {run.card.data}. Score each checkpoint on the same ones, with `swin-det test "
                "CHECKPOINT --data DIR --work-dir NEW`, and compare the new folders."
            )
        if run.card.resampled.labels != first.card.resampled.labels:
            logger.warning(
                f"{first.name} and {run.name} were scored on the same images, but on "
                "different labels or classes. That is part of their difference."
            )


def _card_in(folder: WorkFolder) -> ScoreCard:
    """Read the folder's scores. If it has a checkpoint, they must be of that very file."""
    checkpoint, path = folder.checkpoint, folder.path
    for file in (folder / SCORES, folder / TEST / SCORES):
        if file.is_file():
            card = ScoreCard.read(file)
            if checkpoint is None or _is_of(card, file, checkpoint):
                return card
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give the work folders of `train` or `test`.")
    if checkpoint is None:
        raise InputError(
            f"{path} has no {SCORES} and no checkpoint. `swin-det test CHECKPOINT --work-dir "
            "DIR` writes one, where the images have labels."
        )
    command = ["swin-det", "test", str(checkpoint), "--work-dir", str(folder / TEST)]
    if len(configs := list(path.glob("*.py"))) == 1:  # a model with custom parts needs it
        command.insert(2, str(configs[0]))
    raise InputError(
        f"{path} has no {SCORES} of its {checkpoint.name}, as when a run is unfinished. Score it "
        f"with the command below, adding --data DIR if its data has moved, and compare again.\n"
        f"{shlex.join(command)}"
    )


def _is_of(card: ScoreCard, file: Path, checkpoint: Path) -> bool:
    if card.facts.weights:
        return card.facts.weights == weights_digest(checkpoint)
    # Version 0.1 recorded no digest, and a new run left the earlier one's `test` folder in place.
    is_used_again = file.parent != checkpoint.parent and any(checkpoint.parent.glob("before_*"))
    return not is_used_again or file.stat().st_mtime >= checkpoint.stat().st_mtime
