"""Score a COCO results file."""

import sys
from pathlib import Path

from swin_det.constants import COCO_MAX_DETECTIONS, SCORERS
from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations, read_annotations
from swin_det.data.labels.formats import coco, format_of, role_of_file
from swin_det.data.labels.formats.folders import on_disk
from swin_det.data.labels.holdout import can_divide, divide
from swin_det.data.labels.problems import Problem, describe, refuse_errors
from swin_det.data.labels.results import read_results
from swin_det.data.labels.source import DataFlag, DataSource, JoinedSources, source_of
from swin_det.data.labels.splits import Location, files_of, read_splits
from swin_det.errors import InputError, tell
from swin_det.evaluation.coco import Metrics, score_detections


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
    file that training divides is scored on its held-out images. Warnings go to standard error."""
    source, scored = source_of(truth, DataSource(val_file=val_file, images=images)), None
    if isinstance(source, JoinedSources):
        (joined,) = read_splits([source.for_testing(split)[0]])
        labels, scored, files = joined.whole_file, joined.annotations, files_of([joined])
        tell(f"The {len(scored.images)} images of the sets' {split or 'val'} splits are scored.")
        warnings = [p for each in (*files, labels) for p in each.problems] + _account(source, files)
    else:
        place, is_only_split = _locate(source, split)
        image_folder = None if format_of(place.file) is coco else place.image_folder  # needs none
        labels = read_annotations(place.file, image_folder)
        warnings = labels.problems + (_account(source, [labels]) if image_folder else [])
        if place.part == "train":
            scored = divide(labels, covers_classes=True)["train"]
        elif is_only_split and (as_in_training or split):
            scored = _held_out(labels)
    results = Path(results).expanduser()
    if results.is_dir() or results.suffix.lower() == ".yaml":
        results = _locate(DataSource(results), split)[0].file
    detections, problems = read_results(results, labels)
    if warnings or problems:
        print(describe(warnings + problems), file=sys.stderr)
    kinds = _kinds_to_score(labels, detections)
    if scored is not None:
        labels, image_ids = scored, {image.id for image in scored.images}
        detections = [item for item in detections if item.image_id in image_ids]
    limit = max_detections or COCO_MAX_DETECTIONS
    evaluation = score_detections(
        labels, detections, labels.classes, kinds, scorer or SCORERS[0], limit
    )
    if evaluation.limit_warning:
        print(f"warning: {evaluation.limit_warning}", file=sys.stderr)
    return {f"coco/{key}": value for key, value in evaluation.metrics.items()}


def _account(source: DataSource | JoinedSources, files: list[Annotations]) -> list[Problem]:
    """Return the warnings about unused files, and refuse labels that would be lost."""
    problems = [problem for account in source.accounts(files) for problem in account.problems]
    refuse_errors(problems)
    return problems


def _locate(source: DataSource, split: str | None) -> tuple[Location, bool]:
    """Return the labels to score on, and whether they are a file that training divides."""
    if not on_disk(path := Path(source.data or "").expanduser())[0].exists():
        raise InputError(f"There is no file or folder {path}.")
    place, is_only_split = source.for_testing(split)
    for note in source.found.notes:
        tell(note)
    return place, is_only_split


def _held_out(labels: Annotations) -> Annotations:
    """Return the images that `train --data` validates on. A file that is named as a validation or
    test split, as COCO's own is, stays whole."""
    if role_of_file(labels.path) in ("val", "test") or not can_divide(labels):
        tell(f"All images of {labels.path} are scored, even any that were trained on.")
        return labels
    held_out = divide(labels, covers_classes=True)["val"]
    tell(
        f"{labels.path} has no validation split, so the {len(held_out.images)} of its "
        f"{len(labels.images)} images that training holds out are scored. To score them all, give "
        "it as the first argument, without --data."
    )
    return held_out


def _kinds_to_score(labels: Annotations, detections: list[Annotation]) -> list[str]:
    if not detections:
        return ["bbox", "segm"] if labels.has_masks else ["bbox"]
    if not any(item.segmentation for item in detections):
        return ["bbox"]
    if not labels.has_masks:
        print(f"{labels.path} has no masks; scoring boxes alone.", file=sys.stderr)
        return ["bbox"]
    return ["bbox", "segm"] if any(item.bbox for item in detections) else ["segm"]
