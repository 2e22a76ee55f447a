"""The time that a whole detector takes for an image."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import fmean, median
from time import perf_counter

import numpy as np
import torch
from mmengine.config import Config

from swin_det.choices import Request, RunRecord
from swin_det.config.data import locations_of
from swin_det.config.image_size import test_scale
from swin_det.data.labels.splits import read_files
from swin_det.devices import choose_device, describe_processor
from swin_det.errors import InputError
from swin_det.inference.base import LimitWarning
from swin_det.inference.detector import Detector
from swin_det.inference.onnx_predictor import OnnxPredictor
from swin_det.inference.pixels import PixelReader
from swin_det.inference.torch_predictor.predictor import predictor_of
from swin_det.inference.torch_predictor.saved_model import model_of
from swin_det.planning.trained import plan_predicting
from swin_det.weights.checkpoint import Checkpoint

_IMAGES, _WARM_UP, _ROUNDS = 5, 2, 2
_USUAL_SIZE = (1333, 800)


@dataclass(frozen=True)
class Speed:
    """From an image's pixels to its boxes and masks, one image at a time."""

    latency_ms: float  # the median
    fps: float  # from the mean
    objects: float  # found in an image, on average; each has a mask to make
    images: str  # what they were
    device: str


def measure_speed(
    cfg: Config,
    checkpoint: Checkpoint | None,
    image_size: tuple[int, int] | None = None,
    device: str | None = None,
) -> Speed:
    """Time the detector on a few of its validation images or, if those are not at hand, noise."""
    chosen = choose_device(device)
    record = checkpoint.record if checkpoint else RunRecord()
    plan = plan_predicting(cfg, Request(image_size=image_size), record)
    saved = model_of(cfg, plan, checkpoint, cfg.filename)
    images, kind = _validation_images(cfg, saved.reader), "validation images"
    if not images:
        images, kind = [_noise(image_size or test_scale(cfg), saved.reader)], "noise"
    if checkpoint is None:
        kind += ", with untrained weights"
    return _timed(Detector(predictor_of(saved, chosen)), images, kind, describe_processor(chosen))


def measure_file_speed(model: OnnxPredictor) -> Speed:
    """An exported file does not know where its data is, so it is timed on noise."""
    cpu, images = torch.device("cpu"), [_noise(model.facts.get("image_size"), model.reader)]
    where = f"{describe_processor(cpu)}, in {model.runtime}"
    return _timed(Detector(model), images, "noise", where)


def _timed(detector: Detector, images: Sequence[np.ndarray], kind: str, device: str) -> Speed:
    seconds, counts = [], []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LimitWarning)
        for image in islice(cycle(images), _WARM_UP + _ROUNDS * _IMAGES):
            start = perf_counter()
            counts.append(len(detector.predict(image)))  # which waits for a GPU, to copy from it
            seconds.append(perf_counter() - start)
    seconds, counts = seconds[_WARM_UP:], counts[_WARM_UP:]
    return Speed(1000 * median(seconds), 1 / fmean(seconds), fmean(counts), kind, device)


def _noise(size: tuple[int, int] | None, reader: PixelReader) -> np.ndarray:
    width, height = sorted(size or _USUAL_SIZE, reverse=True)
    channels = reader.channels if reader.is_raw else 3
    return np.random.default_rng(0).integers(256, size=(height, width, channels), dtype=np.uint8)


def _validation_images(cfg: Config, reader: PixelReader) -> list[np.ndarray]:
    with suppress(InputError, OSError):
        for labels in read_files(locations_of(cfg, "test")[:1]).values():
            return [reader.read(image.path) for image in labels.images[-_IMAGES:]]
    return []
