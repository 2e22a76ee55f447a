"""A trained detector, for use from Python."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pycocotools import mask as rle

from swin_det.compat.imports import explaining_missing_libraries
from swin_det.constants import DEFAULT_SCORE
from swin_det.errors import InputError, some_of
from swin_det.faults import explaining_faults
from swin_det.inference.base import LoadedPredictor, Options, Predictor, TiledPredictor, batched
from swin_det.inference.detections import Detections, clipped
from swin_det.inference.onnx_predictor import is_onnx, load_onnx, refuse_runtime
from swin_det.inference.pixels import ImageLike
from swin_det.inference.sources import holds_many, read_each
from swin_det.prompts import PromptLike, as_prompt

if TYPE_CHECKING:
    import torch

Score = float | Literal["auto"]

_USUAL_NMS_IOU = 0.5


class Detector:
    """A trained detector that finds objects in images and videos.

    Make one with `Detector.load`. Several threads may share it.

    Attributes:
        classes: The class names, in the order of the labels.
        threshold: The minimum score that validation chose, or `None` if the file has none.
        model: The torch model, to look into or put hooks on, or `None` for an ONNX file.

    Example:
        >>> detector = Detector.load("run/best.pth")
        >>> found = detector.predict("photo.jpg")
    """

    def __init__(self, predictor: LoadedPredictor) -> None:
        self.classes: tuple[str, ...] = predictor.classes
        self.threshold: float | None = predictor.threshold  # what `score="auto"` stands for
        self.model: Any = getattr(predictor, "model", None)
        self._predictor, self._reader = predictor, predictor.reader

    @classmethod
    def load(
        cls,
        checkpoint: str | Path,
        *,
        device: "str | torch.device | None" = None,
        image_size: tuple[int, int] | None = None,
        config: str | Path | None = None,
        max_detections: int | None = None,
        proposals: int | None = None,
        runtime: str | None = None,
        amp: bool = False,
        execution: str = "auto",
        prompt: PromptLike | None = None,
    ) -> "Detector":
        """Load a detector.

        Args:
            checkpoint: A file, a URL, a published name, `hf://owner/name`, a folder that
                transformers saved, or an end-to-end ONNX file, which needs no torch.
            device: Where to run. Default: a CUDA GPU, else the CPU.
            image_size: The long and the short side to fit images in. Default: that of training.
            config: The config, if the checkpoint holds none or its model has parts of your own.
            max_detections: The most objects to find in one image or tile.
            proposals: The number of boxes that the RPN passes on. Fewer are quicker.
            runtime: What runs an ONNX file: `"onnxruntime"`, the default, or `"openvino"`.
            amp: Whether to use mixed precision, which is bf16, or fp16 on a GPU that lacks it.
            execution: How the model runs: `"stock"`, `"batched"`, `"graphed"`, or `"auto"` for
                the fastest that is possible. It does not change the results.
            prompt: For Grounding DINO, the classes to find: `"cat, vest=reflective vest"`, a list
                of such entries, or a dict from each class's name to its words.

        Returns:
            The detector, ready to predict.

        Example:
            >>> detector = Detector.load("run/best.pth", device="cpu", max_detections=300)
        """
        fixed: Any = dict(image_size=image_size, max_detections=max_detections, proposals=proposals)
        return cls(
            load_predictor(
                checkpoint, device, runtime, amp, execution, prompt, config=config, **fixed
            )
        )

    def predict(
        self,
        photo: ImageLike,
        *,
        score: Score = DEFAULT_SCORE,
        tile: int | None = None,
        whole_image: bool = False,
        tta: bool = False,
        max_detections: int | None = None,
        proposals: int | None = None,
        classes: str | Iterable[str] | None = None,
        nms_iou: float | None = None,
        agnostic_nms: bool = False,
        bgr: bool = False,
        prompt: PromptLike | None = None,
    ) -> Detections:
        """Find the objects in one image.

        Args:
            photo: A path, a file's bytes, a PIL image, a uint8 tensor `[3, H, W]`, or a uint8 or
                uint16 array that is grey `[H, W]`, RGB `[H, W, 3]` or RGBA.
            score: The minimum score, or `"auto"` for the one that validation chose.
            tile: The side of overlapping tiles to cover the image with, in its own pixels.
                0 takes the image whole. Default: as in training.
            whole_image: Whether to merge the tiles with one pass over the whole image, which
                finds objects that are larger than a tile.
            tta: Whether to merge mirrored and rescaled views, in up to six times the time.
            max_detections: The most objects in one image or tile. Reaching it gives a warning.
            proposals: The number of boxes that the RPN passes on. Fewer are quicker.
            classes: The names of the classes to keep. Default: all.
            nms_iou: The overlap above which the weaker of two boxes of one class is dropped.
            agnostic_nms: Whether to drop overlapping boxes of different classes too.
            bgr: Whether arrays and tensors are in OpenCV's channel order.
            prompt: For Grounding DINO, the classes to find, in place of those given to `load`.

        Returns:
            The objects, with the highest score first.

        Example:
            >>> found = detector.predict("photo.jpg", score=0.5, tta=True)
        """
        if holds_many(photo):
            raise InputError(f"{photo!s} is a folder or a video. Use predict_each.")
        options: Any = dict(score=score, tile=tile, max_detections=max_detections, bgr=bgr)
        options |= dict(classes=classes, nms_iou=nms_iou, agnostic_nms=agnostic_nms)
        options |= dict(whole_image=whole_image, tta=tta, proposals=proposals, prompt=prompt)
        return next(self.predict_each([photo], **options))

    def predict_each(
        self,
        photos: "ImageLike | Iterable[ImageLike]",
        *,
        score: Score = DEFAULT_SCORE,
        tile: int | None = None,
        whole_image: bool = False,
        tta: bool = False,
        batch_size: int = 1,
        max_detections: int | None = None,
        proposals: int | None = None,
        classes: str | Iterable[str] | None = None,
        nms_iou: float | None = None,
        agnostic_nms: bool = False,
        bgr: bool = False,
        prompt: PromptLike | None = None,
    ) -> Iterator[Detections]:
        """Find the objects in many images, reading each only when it is needed.

        Args:
            photos: An image as `predict` takes it, a folder, a video, or an iterable of these.
            score: The minimum score, or `"auto"` for the one that validation chose.
            tile: The side of overlapping tiles to cover the image with, in its own pixels.
                0 takes the image whole. Default: as in training.
            whole_image: Whether to merge the tiles with one pass over the whole image, which
                finds objects that are larger than a tile.
            tta: Whether to merge mirrored and rescaled views, in up to six times the time.
            batch_size: The images in each pass. It does not change the results.
            max_detections: The most objects in one image or tile. Reaching it gives a warning.
            proposals: The number of boxes that the RPN passes on. Fewer are quicker.
            classes: The names of the classes to keep. Default: all.
            nms_iou: The overlap above which the weaker of two boxes of one class is dropped.
            agnostic_nms: Whether to drop overlapping boxes of different classes too.
            bgr: Whether arrays and tensors are in OpenCV's channel order.
            prompt: For Grounding DINO, the classes to find, in place of those given to `load`.

        Yields:
            The objects of each image or video frame, in order.

        Example:
            >>> counts = {found.path: len(found) for found in detector.predict_each("new_photos")}
        """
        detector = self if prompt is None else Detector(self._predictor.prompted(as_prompt(prompt)))
        tile, labels = (
            self._predictor.record.tile if tile is None else tile,
            detector._labels(classes),
        )
        if whole_image and not tile:
            raise InputError("--whole-image adds a pass to the tiles, so it needs --tile SIZE.")
        predictor: Predictor = detector._augmented if tta else detector._predictor
        if tile:
            predictor = TiledPredictor(predictor, tile, whole_image)
        options = Options(
            detector._score(score), max_detections, nms_iou, batch_size, proposals=proposals
        )
        predictor.check(options)
        for batch in batched(read_each(photos, self._reader, bgr), 1 if tile else batch_size):
            with explaining_faults("Try a smaller --batch-size or --image-size, or --tile."):
                results = predictor.predict([photo.pixels for photo in batch], options)
            for photo, found in zip(batch, results, strict=True):
                if labels is not None:
                    found = found[np.isin(found.labels, labels)]
                found = replace(
                    clipped(found), path=photo.path, frame=photo.frame, _reader=self._reader
                )
                yield _suppressed(found, predictor.nms_iou, nms_iou, agnostic_nms)

    @cached_property
    def _augmented(self) -> Predictor:
        return self._predictor.augmented()

    def _score(self, score: Score) -> float:
        if score != "auto":
            return score
        if self.threshold is None:
            raise InputError(
                "This model records no threshold for --score auto. A run's best.pth does, once "
                "validation finds anything right. `swin-det test` prints a --score to give."
            )
        return self.threshold

    def _labels(self, classes: str | Iterable[str] | None) -> list[int] | None:
        if classes is None:
            return None
        names = [classes] if isinstance(classes, str) else list(classes)
        if unknown := [repr(name) for name in names if name not in self.classes]:
            known = some_of(map(repr, self.classes), 100)
            raise InputError(f"The model has no class {some_of(unknown)}. It has {known}.")
        return [label for label, name in enumerate(self.classes) if name in names]


def _suppressed(
    found: Detections, own_iou: float | None, iou: float | None, is_agnostic: bool
) -> Detections:
    """Apply the NMS that is left to do. A predictor's own has already dealt with each class."""
    if not is_agnostic and (iou is None or own_iou is not None):
        return found
    if iou is None:
        iou = own_iou or _USUAL_NMS_IOU
    boxes = np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]]).astype(float)
    is_kept = np.ones(len(found), bool)
    for index in range(len(found) - 1):
        if is_kept[index]:
            weaker = slice(index + 1, None)
            overlaps = rle.iou(boxes[weaker], boxes[index : index + 1], [0])[:, 0] > iou
            is_kept[weaker] &= ~(
                overlaps & (is_agnostic | (found.labels[weaker] == found.labels[index]))
            )
    return found[is_kept]


def load_predictor(
    source: str | Path,
    device: "str | torch.device | None" = None,
    runtime: str | None = None,
    amp: bool = False,
    execution: str = "auto",
    prompt: PromptLike | None = None,
    **fixed: Any,
) -> LoadedPredictor:
    """Load a checkpoint or an exported file. `fixed` holds the arguments of `load_model`."""
    if asked := as_prompt(prompt):
        return load_predictor(source, device, runtime, amp, execution, **fixed).prompted(asked)
    if is_onnx(source):
        return load_onnx(source, device, runtime, amp=amp, execution=execution != "auto", **fixed)
    refuse_runtime(runtime, source)
    with explaining_missing_libraries():
        from swin_det.devices import choose_device
        from swin_det.inference.torch_predictor.predictor import predictor_of
        from swin_det.inference.torch_predictor.saved_model import load_model

    chosen = choose_device(device)  # before a download
    return predictor_of(load_model(source, **fixed), chosen, amp, execution)
