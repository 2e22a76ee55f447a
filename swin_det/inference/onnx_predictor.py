"""Find the objects in an image with a file from `export --part end-to-end`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from swin_det.choices import HoldOut, RunRecord
from swin_det.constants import RUNTIMES
from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.objects import Detection
from swin_det.data.geometry.pasting import masks_in_boxes
from swin_det.data.labels.identity import Identity
from swin_det.data.labels.seen import Seen
from swin_det.errors import InputError
from swin_det.inference.base import Options, Predictor, finite, within_limit
from swin_det.inference.detections import Detections
from swin_det.inference.onnx_file import OnnxFile
from swin_det.inference.pixels import PixelReader
from swin_det.inference.runtimes import open_session
from swin_det.prompts import Prompt, takes_no_prompt

# Tensors within the graph: the masks before they are pasted, [N + 1, 28, 28], and their boxes.
UNPASTED = ("mask_probabilities", "mask_boxes")

_USUAL_MIN_SCORE = 0.05
_OF_TORCH = ("config", "amp", "execution", "tta", "out", "cfg_options", "launcher")
_AGAIN = "Export it again with that option, or use the checkpoint."


class OnnxPredictor:
    """Runs a file, and knows of its training what the file's metadata says.

    The file's `masks` take memory for objects times pixels. Unless `runs_whole_graph`, they are cut
    off, and each mask is pasted within its own box.
    """

    device_type = "cpu"

    def __init__(
        self, file: OnnxFile, runtime: str | None = None, runs_whole_graph: bool = False
    ) -> None:
        facts = self.facts = file.facts
        if file.inputs != ["image", "score"] or "nms_iou" not in facts:
            raise InputError(
                f"{file.name} does not go from an image to its objects. Write one that does with "
                "`swin-det export CHECKPOINT OUT.onnx --part end-to-end`."
            )
        self.classes, self.category_ids = tuple(facts["classes"]), tuple(facts["category_ids"])
        self.threshold, self.record = facts.get("score_threshold"), _record_in(facts)
        self.nms_iou, self.limit = facts["nms_iou"], facts.get("max_detections")
        self.has_masks = len(file.outputs) > 3
        self.reader = PixelReader(value_range=facts.get("value_range"))
        if facts.get("raw_channels"):
            self.reader = PixelReader("unchanged", facts["raw_channels"])
        is_cut = "mask_threshold" in facts and not runs_whole_graph
        contents = file.with_last_output(UNPASTED) if is_cut else bytes(file.contents)
        self.runtime = runtime or RUNTIMES[0]
        self._run = open_session(contents, self.runtime, file.name)

    def augmented(self) -> Predictor:
        raise InputError("An exported file has one image size, so --tta needs the checkpoint.")

    def prompted(self, prompt: Prompt) -> "OnnxPredictor":
        raise takes_no_prompt()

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


def _record_in(facts: dict[str, Any]) -> RunRecord:
    hold_out, identity = facts.get("hold_out"), facts.get("trained_on")
    return RunRecord(
        hold_out=HoldOut(*hold_out) if hold_out else None,
        trained_on=Identity(*identity) if identity else None,
        seen=Seen.from_text(facts["seen"]) if facts.get("seen") else None,
        tile=facts.get("tile"),
    )


def is_onnx(source: object) -> bool:
    return str(source).lower().endswith(".onnx")


def load_onnx(
    source: str | Path, device: object = None, runtime: str | None = None, **fixed: object
) -> OnnxPredictor:
    """`fixed` holds the options that only a checkpoint can take."""
    if flag := next((key for key in _OF_TORCH if fixed.get(key)), None):
        name = "A config" if flag == "config" else f"--{flag.replace('_', '-')}"
        raise InputError(f"{name} goes with a checkpoint, and {source} is an ONNX file.")
    if given := [f"--{key.replace('_', '-')}" for key, value in fixed.items() if value]:
        raise InputError(f"{source} is fixed at export, and takes no {given[0]}. {_AGAIN}")
    if str(device or "cpu") != "cpu":
        raise InputError(f"swin-det runs ONNX files on the CPU, not on {device}.")
    return OnnxPredictor(OnnxFile.read(source), runtime)


def refuse_runtime(runtime: str | None, source: object) -> None:
    if runtime is not None:
        raise InputError(f"--runtime is for an exported .onnx file, and {source} runs in torch.")
