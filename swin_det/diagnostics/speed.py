"""The time that a whole detector takes for an image."""

import platform
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, median
from time import perf_counter

import numpy as np
import torch
from mmengine.config import Config

from swin_det.config.data import locations_of
from swin_det.config.image_size import test_scale
from swin_det.data.labels.splits import read_splits
from swin_det.engine.process import choose_device
from swin_det.errors import InputError
from swin_det.inference.detector import Detector
from swin_det.predictor.base import LimitWarning
from swin_det.predictor.pixels import PixelReader
from swin_det.predictor.saved_model import model_of
from swin_det.run_spec import RunSpec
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
    saved = model_of(cfg, RunSpec.of_flags(image_size=image_size), checkpoint, cfg.filename)
    images, kind = _validation_images(cfg, saved.reader), "validation images"
    if not images:
        images, kind = [noise(image_size or test_scale(cfg), saved.reader)], "noise"
    if checkpoint is None:
        kind += ", with untrained weights"
    return time_detector(Detector(saved, chosen), images, kind, describe_processor(chosen))


def time_detector(
    detector: Detector, images: Sequence[np.ndarray], kind: str, device: str
) -> Speed:
    seconds, counts = [], []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LimitWarning)
        for image in islice(cycle(images), _WARM_UP + _ROUNDS * _IMAGES):
            start = perf_counter()
            counts.append(len(detector.predict(image)))  # which waits for a GPU, to copy from it
            seconds.append(perf_counter() - start)
    seconds, counts = seconds[_WARM_UP:], counts[_WARM_UP:]
    return Speed(1000 * median(seconds), 1 / fmean(seconds), fmean(counts), kind, device)


def noise(size: tuple[int, int] | None, reader: PixelReader) -> np.ndarray:
    width, height = sorted(size or _USUAL_SIZE, reverse=True)
    channels = reader.channels if reader.is_raw else 3
    return np.random.default_rng(0).integers(256, size=(height, width, channels), dtype=np.uint8)


def describe_processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError):  # on Linux, those two give only the architecture
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return f"{name} (threads: {torch.get_num_threads()})"


def _validation_images(cfg: Config, reader: PixelReader) -> list[np.ndarray]:
    with suppress(InputError, OSError):
        for split in read_splits(locations_of(cfg, "test")[:1]):
            return [reader.read(image.path) for image in split.annotations.images[:_IMAGES]]
    return []
