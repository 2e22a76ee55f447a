"""Score a COCO results file."""

from pathlib import Path

from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations, without_collection
from swin_det.data.labels.formats.folders import on_disk
from swin_det.data.labels.image_records import STRICT
from swin_det.data.labels.results import read_results
from swin_det.data.labels.source import DataFlag, DataSource, source_of
from swin_det.errors import InputError
from swin_det.evaluation.coco import PREFIX, Metrics, require_scorer, score_detections
from swin_det.evaluation.selection import describe_data, read_split, select_split
from swin_det.log import Notes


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
    if as_in_training or split:
        chosen = select_split(source, split, None, STRICT, notes)
    else:
        chosen = read_split(source, source.for_testing()[0], STRICT, notes, needs_images=False)
    describe_data(source, {"test": [chosen]}, notes)
    results = Path(results).expanduser()
    if results.is_dir() or results.suffix.lower() == ".yaml":
        results = DataSource(results).for_testing(split)[0].file
    with without_collection():
        detections, problems = read_results(results, chosen.whole_file)
        notes.warn(*(f"{problem.file}: {problem}" for problem in problems))
        notes.log()
        kinds, scored = (
            _kinds_of(detections, chosen.annotations),
            {i.id for i in chosen.annotations.images},
        )
        detections = [item for item in detections if item.image_id in scored]
        evaluation = score_detections(chosen.annotations, detections, kinds, scorer, max_detections)
    evaluation.notes.log()
    return {PREFIX + key: value for key, value in evaluation.metrics.items()}


def _kinds_of(detections: list[Annotation], labels: Annotations) -> list[str]:
    if not detections:
        return ["bbox", "segm"] if labels.has_masks else ["bbox"]
    if not any(item.segmentation for item in detections):
        return ["bbox"]
    return ["bbox", "segm"] if any(item.bbox for item in detections) else ["segm"]
