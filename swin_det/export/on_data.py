"""What `export --int8 --data` does with the data: calibrate on it, and measure what was lost."""

from collections.abc import Iterator
from random import Random
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from swin_det.choices import Request
from swin_det.data.geometry import tiles
from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.image_records import Leniency
from swin_det.data.labels.source import DataFlag, DataSource, source_of
from swin_det.devices import describe_processor
from swin_det.evaluation.bootstrap import resample
from swin_det.evaluation.coco import KINDS
from swin_det.evaluation.selection import select_split
from swin_det.evaluation.tables import interval_text
from swin_det.export.checks import in_range
from swin_det.export.exportable import plain_resize
from swin_det.export.quantizing import Inputs
from swin_det.inference.labelled import Scoring, read_pixels
from swin_det.inference.onnx_predictor import OnnxPredictor
from swin_det.inference.torch_predictor.inputs import packed
from swin_det.inference.torch_predictor.saved_model import SavedModel
from swin_det.log import Notes, logger, progress_bar

CALIBRATION_IMAGES = 32
MAX_AP_LOSS = 0.02
_CALIBRATION_SCORE = 0.05


class Data(NamedTuple):
    training: Annotations
    validation: Annotations


def read_data(data: DataFlag, saved: SavedModel) -> Data:
    source, leniency, notes = (
        source_of(data, DataSource()),
        Leniency(False, saved.reader.is_raw),
        Notes(),
    )
    validation = select_split(source, None, saved.record, leniency, notes)
    training = select_split(source, "train", saved.record, leniency, Notes())
    notes.log()
    return Data(training.annotations, validation.annotations)


def calibration_inputs(saved: SavedModel, part: str, labels: Annotations) -> Iterator[Inputs]:
    """Yield the part's inputs for some training images, or for one tile of each."""
    random = Random(0)
    images = random.sample(labels.images, min(len(labels.images), CALIBRATION_IMAGES))
    with progress_bar(len(images), "image", desc="calibrating") as bar:
        for image in images:
            pixels = read_pixels(image, saved.reader)
            if tile := saved.record.tile:
                cover = tiles.cover(pixels.shape[0], pixels.shape[1], tile)
                left, top, right, bottom = random.choice(cover)
                pixels = np.ascontiguousarray(pixels[top:bottom, left:right])
            yield _inputs(saved, part, pixels)
            bar.update()


def _inputs(saved: SavedModel, part: str, pixels: np.ndarray) -> Inputs:
    if part == "end-to-end":  # resized already, or a large photo's masks would fill the memory
        image = np.atleast_3d(plain_resize(saved)(dict(img=pixels))["img"])
        return dict(image=image, score=np.array(_CALIBRATION_SCORE, np.float32))
    resized: torch.Tensor = packed(saved, pixels)["inputs"]  # [C, h, w], blue first
    resized = resized.contiguous()
    if part == "backbone":
        model: Any = saved.model
        return dict(images=model.data_preprocessor(dict(inputs=[resized]))["inputs"].numpy())
    if len(resized) >= 3:
        resized = resized[[2, 1, 0, *range(3, len(resized))]]
    return dict(image=in_range(resized[None].float(), saved.reader.value_range).numpy())


def describe_loss(full: OnnxPredictor, quantized: OnnxPredictor, labels: Annotations) -> list[str]:
    """Score and time the two files in turn, and return what to tell the user."""
    found: dict[Scoring, list[Annotation]] = {
        Scoring(each, labels, Request()): [] for each in (full, quantized)
    }
    ratios = []
    with progress_bar(len(labels.images), "image", desc="scoring both") as bar:
        for image in labels.images:
            pixels, times = read_pixels(image, full.reader), [perf_counter()]
            for scoring, detections in found.items():
                detections += scoring.detect([(image, pixels)])[0]
                times.append(perf_counter())
            ratios.append((times[1] - times[0]) / (times[2] - times[1]))
            bar.update()
    before, after = (
        resample(scoring.score(detections)).ap for scoring, detections in found.items()
    )
    lines = [f"On {len(labels.images)} validation images, in onnxruntime:"]
    for kind in before:
        name, loss = f"{KINDS[kind].lower()} AP", before[kind].minus(after[kind])
        lines.append(
            f"  {name} {before[kind].value:.3f} in fp32 and {after[kind].value:.3f} in int8: "
            f"{loss.value:.3f} lost, with a 95% interval of {interval_text(loss.interval)}"
        )
        if loss.value > MAX_AP_LOSS:
            logger.warning(
                f"int8 loses {loss.value:.3f} {name}, which is over {MAX_AP_LOSS}. Try "
                "--int8 without --data, which quantizes less, or ship the fp32 file."
            )
    if not before:
        lines.append("  there are no labels to score")
    processor = describe_processor(torch.device("cpu"))
    return [*lines, f"  int8 is {median(ratios):.2f} times as fast, on {processor}"]
