"""Score an exported file. It has no config, so no mmengine runner is involved."""

from pathlib import Path

import numpy as np

from swin_det.config.limits import limit_for
from swin_det.config.reading import describe_overlap, read_given_split
from swin_det.constants import COCO_MAX_DETECTIONS, DEFAULT_SCORE, SCORERS
from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.image_records import Leniency
from swin_det.data.labels.source import Source
from swin_det.data.labels.splits import warnings_of
from swin_det.data.media.images import ImageRecord, read_image
from swin_det.engine.console import progress_bar
from swin_det.engine.outcome import Outcome, RunFacts, save_results
from swin_det.errors import InputError, Notes, some_of, tell
from swin_det.evaluation.coco import Evaluation, load_scorer, rounded, score_detections
from swin_det.evaluation.matches import find_mistakes
from swin_det.evaluation.score_card import Cost
from swin_det.files import exclusive_use, writing_to
from swin_det.plugin.checkpointer import write_metrics
from swin_det.predictor.base import Options, Predictor, TiledPredictor
from swin_det.predictor.detections import rows_of
from swin_det.predictor.onnx_predictor import OnnxPredictor
from swin_det.predictor.pixels import PixelReader
from swin_det.reporting.report import write_report
from swin_det.reporting.samples import draw_every_image
from swin_det.run_spec import RunSpec


class FileScorer:
    """Gathers what a file finds in labelled images, one at a time, as `test` does."""

    def __init__(
        self, model: OnnxPredictor, labels: Annotations, max_detections: int | None = None
    ) -> None:
        self._model, self._labels = model, labels
        self._predictor: Predictor = TiledPredictor(model, model.tile) if model.tile else model
        self._options = Options(max_detections=max_detections, warns_of_limit=False)
        model.check(self._options)
        self._ids = labels.category_ids(model.classes)
        self._detections: list[Annotation] = []
        used = {item.category_id for item in labels.instances}
        if unknown := [repr(labels.categories[key]) for key in used.difference(self._ids)]:
            if len(unknown) == len(used):
                raise InputError(
                    f"{labels.path} labels {some_of(unknown)}, but the model's classes are "
                    f"{some_of(map(repr, model.classes))}. Use data with the same class names."
                )
            tell(
                f"warning: The labels of {some_of(unknown)} are left out, as the model lacks them."
            )

    def add(self, image: ImageRecord, pixels: np.ndarray) -> None:
        (found,) = self._predictor.predict([pixels], self._options)
        for box, score, label, mask in rows_of(found):
            left, top, right, bottom = box.tolist()
            shape = [left, top, right - left, bottom - top], mask and mask.to_rle(*found.size)
            self._detections.append(Annotation(image.id, self._ids[label], *shape, score=score))

    def evaluation(self, scorer: str | None = None) -> Evaluation:
        model, labels = self._model, self._labels
        scores_masks = model.has_masks and (labels.has_masks or not labels.instances)
        limit = self._options.max_detections or max(model.limit or 0, COCO_MAX_DETECTIONS)
        if model.tile:  # the model's limit is for one tile
            limit = max(limit, limit_for(labels.most_objects))
        kinds, scorer = ["bbox", "segm"] if scores_masks else ["bbox"], scorer or SCORERS[0]
        return score_detections(labels, self._detections, model.classes, kinds, scorer, limit)


def leniency_for(reader: PixelReader, skip_missing: bool = False) -> Leniency:
    return Leniency(skip_missing, reader.is_raw)


def read_pixels(image: ImageRecord, reader: PixelReader) -> np.ndarray:
    """Read an image the way that its labels were drawn."""
    if reader.is_raw:
        return reader.read(image.path)
    return read_image(Path(image.path), image.as_stored, reader.value_range)


def evaluate_file(
    model: OnnxPredictor, path: Path, source: Source, flags: RunSpec, show_dir: Path | None
) -> Outcome:
    """Do for an end-to-end file what `evaluate` does for a checkpoint."""
    load_scorer(flags.scorer or SCORERS[0])
    folder, notes = flags.work_dir or Path("work_dirs", path.stem, "test"), Notes()
    if flags.work_dir is None:
        source.keep_out(folder)
    leniency = leniency_for(model.reader, source.skip_missing)
    split = read_given_split(source, flags.split, model.trained, leniency, notes)
    notes.warn(*(f"{problem.file}: {problem}" for problem in warnings_of({"test": [split]})))
    notes.warn(describe_overlap(split, model.trained))
    notes.info(f"File: {path}, in {model.runtime}.", f"Test data: {split}.")
    labels = split.annotations
    if model.has_masks and labels.instances and not labels.has_masks:
        notes.warn(f"{labels.path} has no masks; scoring boxes alone.")
    for _, text in notes:
        tell(text)

    scorer = FileScorer(model, labels, flags.max_detections)
    with exclusive_use(folder):
        with progress_bar(len(labels.images), "image", desc="testing") as bar:
            for image in labels.images:
                scorer.add(image, read_pixels(image, model.reader))
                bar.update()
        evaluation = scorer.evaluation(flags.scorer)
        if evaluation.limit_warning:
            notes.warn(evaluation.limit_warning)
            tell(f"warning: {evaluation.limit_warning}")
        outcome = _save(model, path, evaluation, folder, notes)
    if show_dir is not None:
        with writing_to(show_dir):
            show_dir.mkdir(parents=True, exist_ok=True)
        draw_every_image(evaluation, show_dir, DEFAULT_SCORE, model.reader.value_range)
    return outcome


def _save(
    model: OnnxPredictor, path: Path, evaluation: Evaluation, folder: Path, notes: Notes
) -> Outcome:
    outcome = Outcome({f"coco/{key}": value for key, value in rounded(evaluation.metrics).items()})
    write_metrics(outcome, folder)
    settings = {"weights": str(path), "runtime": model.runtime, "tile": model.tile}
    settings["image size"] = model.facts.get("image_size")
    facts = RunFacts(None, settings, Cost(model.facts.get("parameters"), None))
    summary, breakdown = save_results(folder, evaluation, facts, submits=True)
    scored = evaluation if evaluation.truth.instances else None
    outcome.summary = [*summary, find_mistakes(scored).advice] if scored else summary
    texts, curves = [text for _, text in notes], dict[str, dict[str, list]](losses={}, scores={})
    shown, value_range = outcome if scored else {}, model.reader.value_range
    write_report(
        folder, path.name, texts, shown, curves, scored, outcome.summary, value_range, breakdown
    )
    return outcome
