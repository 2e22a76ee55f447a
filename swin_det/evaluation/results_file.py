"""Score a COCO results file."""

from dataclasses import replace
from pathlib import Path

from swin_det.choices import RunRecord
from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations, without_collection
from swin_det.data.labels.formats import coco, format_of
from swin_det.data.labels.formats.folders import on_disk
from swin_det.data.labels.image_records import STRICT
from swin_det.data.labels.results import read_results
from swin_det.data.labels.seen import Seen
from swin_det.data.labels.source import DataFlag, DataSource, Source, source_of
from swin_det.data.labels.splits import Split, read_files
from swin_det.data.values import Record, read_json
from swin_det.errors import InputError
from swin_det.evaluation.coco import PREFIX, Evaluation, Metrics, require_scorer, score_detections
from swin_det.evaluation.score_card import ScoreCard
from swin_det.evaluation.selection import account_for_files, describe_data, select_split
from swin_det.log import Notes
from swin_det.work_folder import DETECTIONS, ORIGIN, PREDICTIONS, SCORES

_SCORING_MINIMUM, _FULL_AP = 0.05, 0.9999


def score(
    truth: DataFlag,
    results: str | Path,
    scorer: str | None = None,
    max_detections: int | None = None,
    val_file: str | Path | None = None,
    images: str | Path | None = None,
    *,
    as_in_training: bool = False,
    split: str | None = None,
) -> Metrics:
    """Return the metrics, unrounded, under the keys of `metrics.json`. With `as_in_training`, a
    file that training divides is scored on its held-out images."""
    require_scorer(scorer)
    source, notes = source_of(truth, DataSource(val_file=val_file, images=images)), Notes()
    for folder in source.folders:
        if not on_disk(Path(folder))[0].exists():
            raise InputError(f"There is no file or folder {folder}.")
    results = Path(results).expanduser()
    if as_in_training or split:
        chosen = _as_its_model_was_scored(source, split, results, notes)
    else:
        place = source.for_testing()[0]
        (labels,) = read_files([place], needs_images=format_of(place.file) is not coco).values()
        chosen = Split(place, labels, labels)
        if format_of(place.file) is not coco:
            account_for_files(source, [chosen], notes)
    describe_data(source, {"test": [chosen]}, notes)
    with without_collection():
        detections, problems = read_results(results, chosen.whole_file, split)
        notes.warn(*(f"{problem.file}: {problem}" for problem in problems))
        _require_same_split(detections, chosen, results)
        notes.log()
        kinds, scored = (
            _kinds_of(detections, chosen.annotations),
            {i.id for i in chosen.annotations.images},
        )
        detections = [item for item in detections if item.image_id in scored]
        evaluation = score_detections(chosen.annotations, detections, kinds, scorer, max_detections)
    _require_whole(evaluation, results)
    evaluation.notes.log()
    return {PREFIX + key: value for key, value in evaluation.metrics.items()}


def _origin_of(results: Path) -> Record:
    """Return what `predict` noted beside its results, or nothing for another file."""
    file = results.parent / ORIGIN
    return read_json(file) if results.name == PREDICTIONS and file.is_file() else {}


def _require_whole(evaluation: Evaluation, results: Path) -> None:
    """AP needs the weak detections too, unless the strong ones already find everything."""
    scores = {item.score for item in evaluation.detections}
    at_50 = [value for key, value in evaluation.metrics.items() if key.endswith("_mAP_50")]
    if all(value is None or value > _FULL_AP for value in at_50):
        return
    if (cut := _origin_of(results).get("min_score", 0)) > _SCORING_MINIMUM:
        raise InputError(
            f"{results} has only the detections that score {cut} or more, so its AP would be too "
            f"low. Predict again with --score {_SCORING_MINIMUM}, or use `swin-det test`."
        )
    if len(scores) > 1 and min(scores) > 2 * _SCORING_MINIMUM:
        evaluation.notes.warn(
            f"No detection scores under {min(scores):.2g}. If weaker ones were cut, this is the AP "
            f"at that threshold, and the model's own, at {_SCORING_MINIMUM}, may be higher."
        )


def _as_its_model_was_scored(
    source: Source, name: str | None, results: Path, notes: Notes
) -> Split:
    """Choose the images by what `train`, `test` or `predict` left beside their results."""
    card = results.parent / SCORES
    if seen := _origin_of(results).get("seen"):
        record = RunRecord(seen=Seen.from_text(seen))
        return select_split(source, name, record, STRICT, notes)
    if not (
        results.name == DETECTIONS and card.is_file() and (names := ScoreCard.read(card).names)
    ):
        return select_split(source, name, None, STRICT, notes)
    split = select_split(source, name, None, STRICT, Notes())
    scored = {image.id for image in split.whole_file.images if image.file_name in names}
    if len(scored) != len(names):
        raise _changed(results, split)
    return replace(split, annotations=split.whole_file.only(scored))


def _require_same_split(detections: list[Annotation], split: Split, results: Path) -> None:
    """Refuse results that are for a part of a divided file, but for another than is held out."""
    covered, scored = (
        {item.image_id for item in detections},
        {i.id for i in split.annotations.images},
    )
    is_of_a_part = results.name != PREDICTIONS and 3 * len(covered) < len(split.whole_file.images)
    if split.location.part == "val" and is_of_a_part and covered - scored and scored - covered:
        raise _changed(results, split)


def _changed(results: Path, split: Split) -> InputError:
    return InputError(
        f"{results} is for other images than are now scored of {split.location.file}, as when the "
        "folder has changed. Score the checkpoint again with `swin-det test`."
    )


def _kinds_of(detections: list[Annotation], labels: Annotations) -> list[str]:
    if not detections:
        return ["bbox", "segm"] if labels.has_masks else ["bbox"]
    if not any(item.segmentation for item in detections):
        return ["bbox"]
    return ["bbox", "segm"] if any(item.bbox for item in detections) else ["segm"]
