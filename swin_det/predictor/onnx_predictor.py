"""Find the objects in an image with a file from `export --part end-to-end`, in onnxruntime."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.objects import Detection
from swin_det.errors import InputError, import_extra
from swin_det.predictor.base import Options, finite, within_limit
from swin_det.predictor.detections import Detections
from swin_det.predictor.pixels import PixelReader

_METADATA = (
    "classes",
    "category_ids",
    "tile",
    "score_threshold",
    "nms_iou",
    "max_detections",
    "value_range",
    "raw_channels",
)
_AGAIN = "Export it again with that option, or use the checkpoint."


class OnnxPredictor:
    """It also stands in for a `SavedModel`, with what the file's metadata says."""

    def __init__(self, contents: Path | bytes, name: object) -> None:
        runtime = import_extra("onnxruntime", "onnx")
        try:
            self._session = runtime.InferenceSession(contents, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no other base
            raise InputError(f"onnxruntime cannot load {name}: {error}") from error
        stated = self._session.get_modelmeta().custom_metadata_map
        inputs = [each.name for each in self._session.get_inputs()]
        if inputs != ["image", "score"] or "nms_iou" not in stated:
            raise InputError(
                f"{name} does not go from an image to its objects. Write one that does with "
                "`swin-det export CHECKPOINT OUT.onnx --part end-to-end`."
            )
        facts: dict[str, Any] = {key: json.loads(stated.get(key, "null")) for key in _METADATA}
        self.classes, self.category_ids = tuple(facts["classes"]), tuple(facts["category_ids"])
        self.tile, self.threshold = facts["tile"], facts["score_threshold"]
        self.nms_iou, self._limit = facts["nms_iou"], facts["max_detections"]
        self.has_masks = len(self._session.get_outputs()) > 3
        self.reader = PixelReader(value_range=facts["value_range"])
        if facts["raw_channels"]:
            self.reader = PixelReader("unchanged", facts["raw_channels"])

    def check(self, options: Options) -> None:
        if options.nms_iou not in (None, self.nms_iou):
            raise InputError(f"This file's NMS is fixed at IoU {self.nms_iou}. Use the checkpoint.")
        asked = options.max_detections
        if asked is not None and not 1 <= asked <= (self._limit or asked):
            raise InputError(f"This file gives 1 to {self._limit} detections. {_AGAIN}")

    def predict(self, images: Sequence[np.ndarray], options: Options) -> list[Detections]:
        found = [self._predict_one(image, options.score or 0) for image in images]
        remedy = "and may hold more objects; see export --max-detections"
        return within_limit(found, options, options.max_detections or self._limit, remedy)

    def _predict_one(self, image: np.ndarray, score: float) -> Detections:
        if image.dtype != np.uint8:
            raise InputError(f"An end-to-end file takes 8-bit images, not {image.dtype}.")
        inputs = dict(image=np.ascontiguousarray(image), score=np.array(score, np.float32))
        boxes, scores, labels, *masks = self._session.run(None, inputs)
        cropped = map(CroppedMask.of, masks[0]) if masks else [None] * len(boxes)
        rows = list(map(Detection, boxes, scores.tolist(), labels.tolist(), cropped))
        return Detections.of(finite(rows), self.classes, image.shape[:2], self.has_masks)


def is_onnx(source: str | Path) -> bool:
    return str(source).lower().endswith(".onnx")


def load_onnx(source: str | Path, device: object, **fixed: object) -> OnnxPredictor:
    """`fixed` holds the options that only a checkpoint can take."""
    if not (path := Path(source).expanduser()).is_file():
        raise InputError(f"There is no file {path}.")
    if given := [f"--{key.replace('_', '-')}" for key, value in fixed.items() if value]:
        raise InputError(f"{source} is fixed at export, and takes no {given[0]}. {_AGAIN}")
    if str(device or "cpu") != "cpu":
        raise InputError(f"swin-det runs ONNX files on the CPU, not on {device}.")
    return OnnxPredictor(path, source)
