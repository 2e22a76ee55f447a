"""Score a COCO results file."""

import sys
from pathlib import Path

from swin_det.constants import COCO_MAX_DETECTIONS, SCORERS
from swin_det.data.annotations import read_annotations
from swin_det.data.formats import coco, format_of
from swin_det.data.formats.folders import on_disk
from swin_det.data.problems import describe
from swin_det.data.results import read_results
from swin_det.data.source import DataSource
from swin_det.errors import InputError, tell
from swin_det.evaluation.coco import Metrics, score_detections


def _located(source: DataSource) -> tuple[Path, Path | None]:
    """The labels of the validation split. COCO's need no images."""
    if not on_disk(path := Path(source.data or "").expanduser())[0].exists():
        raise InputError(f"There is no file or folder {path}.")
    (file, image_folder, *_), _ = source.for_testing()
    for note in source.found.notes:
        tell(note)
    return file, None if format_of(file) is coco else image_folder


def score(
    truth: str | Path,
    results: str | Path,
    scorer: str | None = None,
    max_detections: int | None = None,
    val_file: str | Path | None = None,
    images: str | Path | None = None,
) -> Metrics:
    """Unrounded, under the keys of `metrics.json`. Warnings go to standard error."""
    labels = read_annotations(*_located(DataSource(truth, val_file=val_file, images=images)))
    results = Path(results).expanduser()
    is_data_set = results.is_dir() or results.suffix.lower() == ".yaml"
    detections, problems = read_results(
        _located(DataSource(results))[0] if is_data_set else results, labels
    )
    if warnings := describe(labels.problems + problems):
        print(warnings, file=sys.stderr)
    has_masks = not detections or any(item["segmentation"] for item in detections)
    if detections and has_masks and not labels.has_masks:
        print(f"{truth} has no masks; scoring boxes alone.", file=sys.stderr)
    kinds = ["segm"] if has_masks and labels.has_masks else []
    if not (kinds and detections) or any(item["bbox"] for item in detections):
        kinds.insert(0, "bbox")
    cap = max_detections or COCO_MAX_DETECTIONS
    evaluation = score_detections(
        labels, detections, labels.classes, kinds, scorer or SCORERS[0], cap
    )
    if evaluation.cap_warning:
        print(f"warning: {evaluation.cap_warning}", file=sys.stderr)
    return {f"coco/{key}": value for key, value in evaluation.metrics.items()}
