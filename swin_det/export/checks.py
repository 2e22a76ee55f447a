"""Compare an exported graph, run in onnxruntime, with the model in torch."""

from copy import deepcopy
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.constants import RUNTIMES
from swin_det.data.media.bit_depth import ValueRange
from swin_det.errors import InputError, RunError
from swin_det.inference.base import Options
from swin_det.inference.detections import Detections
from swin_det.inference.onnx_file import OnnxFile
from swin_det.inference.onnx_predictor import OnnxPredictor
from swin_det.inference.pixels import PixelReader
from swin_det.inference.runtimes import Session, open_session
from swin_det.inference.torch_predictor.predictor import TorchPredictor
from swin_det.inference.torch_predictor.saved_model import SavedModel

Sizes = list[tuple[int, int]]  # heights and widths

MIN_SCORE = "min_score"  # the constant in a detector's graph
CHECKED_SIZES = ((224, 448), (331, 157))  # the sides of the second are primes
_MAP_TOLERANCE = 1e-3  # of a map's largest value
_BOX_TOLERANCE, _SCORE_TOLERANCE, _MASK_TOLERANCE = 0.1, 1e-3, 0.01  # pixels; score; of a mask
_MIN_AGREEMENT = 0.9  # rounding may tip an NMS or a tie the other way


def noise_images(batch: int, channels: int, size: tuple[int, int]) -> Tensor:
    """Blobs and grain from 0 to 1, so that no two places score alike."""
    generator = torch.Generator().manual_seed(sum(size))
    cells = torch.rand(batch, channels, 9, 9, generator=generator)
    blobs = F.interpolate(cells, size, mode="bilinear")
    return 0.8 * blobs + 0.2 * torch.rand(batch, channels, *size, generator=generator)


def noise_photo(reader: PixelReader, size: tuple[int, int]) -> np.ndarray:
    """[H, W, channels] bytes."""
    image = noise_images(1, reader.channels if reader.is_raw else 3, size)[0] * 255
    return image.round().byte().permute(1, 2, 0).contiguous().numpy()


def in_range(image: Tensor, value_range: ValueRange | None) -> Tensor:
    """Return the 16-bit image that would be scaled to this one."""
    low, high = value_range or (0, 255)
    return low + image * ((high - low) / 255)


def _session(graph: onnx.ModelProto) -> Session:
    try:
        return open_session(graph.SerializeToString(), RUNTIMES[0], "it")
    except InputError as error:
        raise RunError(f"The export was not kept: {error}") from error


def _run(session: Session, name: str, example: Tensor, **others: np.ndarray) -> list[np.ndarray]:
    try:
        return session({name: example.numpy(), **others})
    except RunError as error:
        raise _mismatch(example, str(error)) from error


def _mismatch(example: Tensor | np.ndarray, detail: str) -> RunError:
    return RunError(f"The export was not kept: on an input of {list(example.shape)}, {detail}.")


@torch.no_grad()
def check_backbone(saved: SavedModel, graph: onnx.ModelProto, sizes: Sizes) -> str:
    model: Any = saved.model
    session, worst = _session(graph), 0.0
    for batch, size in zip((1, 3), sizes, strict=True):
        images = noise_images(batch, model.backbone.spec.in_channels, size) * 4 - 2
        for actual, expected in zip(
            _run(session, "images", images), model.backbone(images), strict=True
        ):
            if actual.shape != expected.shape:
                raise _mismatch(images, f"a map is {actual.shape}, not {tuple(expected.shape)}")
            error = float(np.abs(actual - expected.numpy()).max() / expected.abs().max().item())
            if not error <= _MAP_TOLERANCE:
                raise _mismatch(images, f"a map is off by {error:.2g} of its largest value")
            worst = max(worst, error)
    return f"with batches of 1 and 3, it is within {worst:.1g} of torch"


def check_detector(saved: SavedModel, graph: onnx.ModelProto, sizes: Sizes) -> str:
    """Compare with mmdet's own prediction, with no threshold: else both might find nothing."""
    graph = deepcopy(graph)
    threshold = next(each for each in graph.graph.initializer if each.name == MIN_SCORE)
    threshold.CopyFrom(onnx.numpy_helper.from_array(np.zeros(1, np.float32), MIN_SCORE))
    session = _session(graph)
    # The file takes the channels that the model does, and leaves the resizing to its user.
    reader = PixelReader("unchanged", saved.reader.channels)
    predictor = TorchPredictor(saved._replace(resizing=(), reader=reader))
    agreed = total = 0
    for size in sizes:
        photo = noise_photo(reader, size)
        (expected,) = predictor.predict([photo], Options(0, warns_of_limit=False))
        image = torch.from_numpy(photo).permute(2, 0, 1)[None].float().contiguous()
        actual = _run(session, "image", in_range(image, saved.reader.value_range))
        matched, count = _agreeing(actual, _arrays(expected)), max(len(expected), len(actual[0]), 1)
        if matched < _MIN_AGREEMENT * count:
            raise _mismatch(image, f"{matched} of {count} detections equal torch's")
        agreed, total = agreed + matched, total + count
    return f"{agreed} of {total} detections equal torch's"


def sizes_around(scale: tuple[int, int]) -> Sizes:
    """Return a wide image that must shrink, and a tall one that must grow."""
    long_side, short_side = max(scale), min(scale)
    return [
        (round(short_side * 1.37), round(long_side * 1.23)),
        (long_side // 2 + 1, short_side // 3 + 2),
    ]


def check_end_to_end(saved: SavedModel, graph: onnx.ModelProto, sizes: Sizes) -> str:
    """Compare with `predict`, with no threshold, and with one that drops about half the objects."""
    exported, original = (
        OnnxPredictor(OnnxFile(graph.SerializeToString(), "it"), runs_whole_graph=True),
        TorchPredictor(saved),
    )
    agreed, total, score = 0, 0, 0.0
    for size in sizes:
        image = noise_photo(saved.reader, size)
        (expected,) = original.predict([image], Options(0, warns_of_limit=False))
        if total and len(expected) > 1:
            score = _in_widest_gap(expected.scores)
            expected = expected[expected.scores >= score]
        try:
            (actual,) = exported.predict([image], Options(score, warns_of_limit=False))
        except RunError as error:
            raise _mismatch(image, str(error)) from error
        matched = _agreeing(_arrays(actual), _arrays(expected))
        if matched < _MIN_AGREEMENT * (count := max(len(expected), len(actual), 1)):
            raise _mismatch(image, f"{matched} of {count} detections equal predict's")
        agreed, total = agreed + matched, total + count
    return f"{agreed} of {total} detections equal predict's"


def check_that_it_runs(saved: SavedModel, graph: onnx.ModelProto, part: str) -> None:
    """For a quantized graph, which is not meant to equal torch, least of all on noise."""
    model: Any = saved.model
    session, channels = _session(graph), model.backbone.spec.in_channels
    for size in CHECKED_SIZES:
        if part == "end-to-end":
            example = torch.from_numpy(noise_photo(saved.reader, size))
            outputs = _run(session, "image", example, score=np.array(0.05, np.float32))
        else:
            example = noise_images(1, channels, size)
            outputs = _run(session, graph.graph.input[0].name, example)
        if not all(np.isfinite(output).all() for output in outputs):
            raise _mismatch(example, "it gives values that are not numbers")


def _in_widest_gap(scores: np.ndarray) -> float:
    """Return a threshold among the weaker half of falling scores that rounding cannot tip."""
    weaker = scores[(len(scores) - 1) // 2 :]
    return float(weaker[np.diff(weaker).argmin() :][:2].mean())


def _arrays(found: Detections) -> list[Any]:
    return [found.boxes, found.scores, found.labels, found.masks]


def _agreeing(actual: list[Any], expected: list[Any]) -> int:
    """Count the detections that agree. Each side has boxes, scores, labels and perhaps masks."""
    is_same = (  # [expected, actual]
        (np.abs(expected[0][:, None] - actual[0]).max(2) <= _BOX_TOLERANCE)
        & (np.abs(expected[1][:, None] - actual[1]) <= _SCORE_TOLERANCE)
        & (expected[2][:, None] == actual[2])
    )
    if expected[3] is None:
        return int(is_same.any(1).sum())
    for row, column in np.argwhere(is_same):
        ours, theirs = actual[3][column], expected[3][row]
        differing = (ours != theirs).sum() if ours.shape == theirs.shape else np.inf
        is_same[row, column] = differing <= _MASK_TOLERANCE * theirs.sum() + 1
    return int(is_same.any(1).sum())
