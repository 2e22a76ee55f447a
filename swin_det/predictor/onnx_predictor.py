"""Find the objects in an image with a file from `export --part end-to-end`."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from swin_det.constants import RUNTIMES
from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.objects import Detection
from swin_det.data.geometry.pasting import masks_in_boxes
from swin_det.data.labels.identity import Identity
from swin_det.errors import InputError, import_extra
from swin_det.predictor.base import Options, finite, within_limit
from swin_det.predictor.detections import Detections
from swin_det.predictor.pixels import PixelReader
from swin_det.predictor.runtimes import open_session
from swin_det.run_spec import HoldOut, RunSpec

# Tensors within the graph: the masks before they are pasted, [N + 1, 28, 28], and their boxes.
UNPASTED = ("mask_probabilities", "mask_boxes")

_USUAL_MIN_SCORE = 0.05
_AGAIN = "Export it again with that option, or use the checkpoint."


class OnnxPredictor:
    """It also stands in for a `SavedModel`, with what the file's metadata says.

    The file's `masks` take memory for objects times pixels. Unless `runs_whole_graph`, they are cut
    off, and each mask is pasted within its own box.
    """

    def __init__(
        self, graph: Any, name: object, runtime: str | None = None, runs_whole_graph: bool = False
    ) -> None:
        facts = self.facts = metadata_of(graph)
        if [each.name for each in graph.graph.input] != [
            "image",
            "score",
        ] or "nms_iou" not in facts:
            raise InputError(
                f"{name} does not go from an image to its objects. Write one that does with "
                "`swin-det export CHECKPOINT OUT.onnx --part end-to-end`."
            )
        self.classes, self.category_ids = tuple(facts["classes"]), tuple(facts["category_ids"])
        self.tile, self.threshold = facts.get("tile"), facts.get("score_threshold")
        self.nms_iou, self.limit = facts["nms_iou"], facts.get("max_detections")
        self.has_masks = len(graph.graph.output) > 3
        self.reader = PixelReader(value_range=facts.get("value_range"))
        if facts.get("raw_channels"):
            self.reader = PixelReader("unchanged", facts["raw_channels"])
        if "mask_threshold" in facts and not runs_whole_graph:
            graph = _with_unpasted_masks(graph)
        self.runtime = runtime or RUNTIMES[0]
        self._run = open_session(graph.SerializeToString(), self.runtime, name)

    @property
    def trained(self) -> RunSpec:
        """What the file records of its training data, by which `test` finds the held-out images."""
        hold_out, identity = self.facts.get("hold_out"), self.facts.get("trained_on")
        return RunSpec(
            hold_out=HoldOut(*hold_out) if hold_out else None,
            trained_on=Identity(*identity) if identity else None,
        )

    def check(self, options: Options) -> None:
        if options.nms_iou not in (None, self.nms_iou):
            raise InputError(f"This file's NMS is fixed at IoU {self.nms_iou}. Use the checkpoint.")
        if options.proposals is not None:
            raise InputError(f"This file's number of proposals is fixed. {_AGAIN}")
        asked = options.max_detections
        if asked is not None and not 1 <= asked <= (self.limit or asked):
            raise InputError(f"This file gives 1 to {self.limit} detections. {_AGAIN}")

    def predict(self, images: Sequence[np.ndarray], options: Options) -> list[Detections]:
        score = options.score
        if score is None:
            score = self.facts.get("min_score", _USUAL_MIN_SCORE)
        found = [self._predict_one(image, score) for image in images]
        remedy = "and may hold more objects; see export --max-detections"
        return within_limit(found, options, options.max_detections or self.limit, remedy)

    def _predict_one(self, image: np.ndarray, score: float) -> Detections:
        if image.dtype != np.uint8:
            raise InputError(f"An end-to-end file takes 8-bit images, not {image.dtype}.")
        inputs = dict(image=np.ascontiguousarray(image), score=np.array(score, np.float32))
        boxes, scores, labels, *masks = self._run(inputs)
        size = image.shape[0], image.shape[1]
        cropped: Iterable[CroppedMask | None] = [None] * len(boxes)
        if len(masks) == len(UNPASTED):
            cropped = masks_in_boxes(masks[0], masks[1], size, self.facts["mask_threshold"])
        elif masks:
            cropped = map(CroppedMask.of, masks[0])
        rows = list(map(Detection, boxes, scores.tolist(), labels.tolist(), cropped))
        return Detections.of(finite(rows), self.classes, size, self.has_masks)


def _with_unpasted_masks(graph: Any) -> Any:
    """Return a copy of the graph that ends in `UNPASTED` in place of `masks`."""
    onnx, cut = import_extra("onnx", "onnx"), type(graph)()
    cut.CopyFrom(graph)
    del cut.graph.output[3:]
    for name in UNPASTED:
        cut.graph.output.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        )
    needed = {output.name for output in cut.graph.output}
    for index, node in reversed(list(enumerate(graph.graph.node))):
        if needed.intersection(node.output):
            needed.update(node.input)
        else:
            del cut.graph.node[index]
    for index, tensor in reversed(list(enumerate(graph.graph.initializer))):
        if tensor.name not in needed:
            del cut.graph.initializer[index]
    return cut


def is_onnx(source: object) -> bool:
    return str(source).lower().endswith(".onnx")


def read_graph(source: str | Path) -> Any:
    if not (path := Path(source).expanduser()).is_file():
        raise InputError(f"There is no file {path}.")
    onnx = import_extra("onnx", "onnx")
    try:
        return onnx.load(path, format="protobuf")
    except Exception as error:  # protobuf's and onnx's own share no other base
        raise InputError(f"{path} is damaged, or is not an ONNX file ({error}).") from error


def metadata_of(graph: Any) -> dict[str, Any]:
    """Return the entries that are JSON, as ours are. Other tools add their own."""
    facts = {}
    for entry in graph.metadata_props:
        try:
            facts[entry.key] = json.loads(entry.value)
        except ValueError:
            continue
    return facts


def load_onnx(
    source: str | Path, device: object = None, runtime: str | None = None, **fixed: object
) -> OnnxPredictor:
    """`fixed` holds the options that only a checkpoint can take."""
    if given := [f"--{key.replace('_', '-')}" for key, value in fixed.items() if value]:
        raise InputError(f"{source} is fixed at export, and takes no {given[0]}. {_AGAIN}")
    if str(device or "cpu") != "cpu":
        raise InputError(f"swin-det runs ONNX files on the CPU, not on {device}.")
    return OnnxPredictor(read_graph(source), source, runtime)


def refuse_runtime(runtime: str | None, source: object) -> None:
    if runtime is not None:
        raise InputError(f"--runtime is for an exported .onnx file, and {source} runs in torch.")
