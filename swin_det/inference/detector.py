"""A trained detector, for use from Python."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torchvision.ops import batched_nms

from swin_det.config.runtime import execution_on
from swin_det.constants import DEFAULT_SCORE
from swin_det.engine.faults import explaining_faults
from swin_det.engine.process import choose_device
from swin_det.errors import InputError, some_of
from swin_det.inference.sources import holds_many, read_each
from swin_det.predictor.augmented import AugmentedPredictor
from swin_det.predictor.base import Options, Predictor, TiledPredictor, batched
from swin_det.predictor.detections import Detections
from swin_det.predictor.onnx_predictor import OnnxPredictor, is_onnx, load_onnx, refuse_runtime
from swin_det.predictor.pixels import ImageLike
from swin_det.predictor.saved_model import SavedModel, load_model
from swin_det.predictor.torch_predictor import Running, TorchPredictor

Score = float | Literal["auto"]

_USUAL_NMS_IOU = 0.5


class Detector:
    """A trained detector that finds objects in images and videos.

    Make one with `Detector.load`. Several threads may share it.

    Attributes:
        classes: The class names, in the order of the labels.
        threshold: The minimum score that validation chose, or `None` if the file has none.

    Example:
        >>> detector = Detector.load("run/best.pth")
        >>> found = detector.predict("photo.jpg")
    """

    def __init__(
        self,
        saved: SavedModel | OnnxPredictor,
        device: torch.device,
        amp: bool = False,
        execution: str = "auto",
    ) -> None:
        self.classes: tuple[str, ...] = saved.classes
        self.threshold: float | None = saved.threshold  # what `score="auto"` stands for
        self._reader, self._tile = saved.reader, saved.tile
        self._saved = saved
        self._predictor: Predictor
        if isinstance(saved, OnnxPredictor):
            if amp or execution != "auto":
                flag = "--amp" if amp else "--execution"
                raise InputError(f"{flag} goes with a checkpoint, and this is an ONNX file.")
            self._predictor = saved
        else:
            running = Running(execution_on(device.type, execution), amp)
            self._predictor = TorchPredictor(saved._replace(model=saved.model.to(device)), running)

    @classmethod
    def load(
        cls,
        checkpoint: str | Path,
        *,
        device: str | torch.device | None = None,
        image_size: tuple[int, int] | None = None,
        config: str | Path | None = None,
        max_detections: int | None = None,
        proposals: int | None = None,
        runtime: str | None = None,
        amp: bool = False,
        execution: str = "auto",
    ) -> "Detector":
        """Load a detector.

        Args:
            checkpoint: A file, a URL, a published name, or an end-to-end ONNX file.
            device: Where to run. Default: a CUDA GPU, else the CPU.
            image_size: The long and the short side to fit images in. Default: that of training.
            config: The config, if the checkpoint holds none or its model has parts of your own.
            max_detections: The most objects to find in one image or tile.
            proposals: The number of boxes that the RPN passes on. Fewer are quicker.
            runtime: What runs an ONNX file: `"onnxruntime"`, the default, or `"openvino"`.
            amp: Whether to use mixed precision, which is bf16, or fp16 on a GPU that lacks it.
            execution: How the model runs: `"stock"`, `"batched"`, `"graphed"`, or `"auto"` for
                the fastest that is possible. It does not change the results.

        Returns:
            The detector, ready to predict.

        Example:
            >>> detector = Detector.load("run/best.pth", device="cpu", max_detections=300)
        """
        saved, chosen = load_saved(
            checkpoint, device, image_size, config, runtime, max_detections, proposals
        )
        return cls(saved, chosen, amp, execution)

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
            tta: Whether to merge mirrored and rescaled views, in about six times the time.
            max_detections: The most objects in one image or tile. Reaching it gives a warning.
            proposals: The number of boxes that the RPN passes on. Fewer are quicker.
            classes: The names of the classes to keep. Default: all.
            nms_iou: The overlap above which the weaker of two boxes of one class is dropped.
            agnostic_nms: Whether to drop overlapping boxes of different classes too.
            bgr: Whether arrays and tensors are in OpenCV's channel order.

        Returns:
            The objects, with the highest score first.

        Example:
            >>> found = detector.predict("photo.jpg", score=0.5, tta=True)
        """
        if holds_many(photo):
            raise InputError(f"{photo!s} is a folder or a video. Use predict_each.")
        options: Any = dict(score=score, tile=tile, max_detections=max_detections, bgr=bgr)
        options |= dict(classes=classes, nms_iou=nms_iou, agnostic_nms=agnostic_nms)
        options |= dict(whole_image=whole_image, tta=tta, proposals=proposals)
        return next(self.predict_each([photo], **options))

    def predict_each(
        self,
        photos: ImageLike | Iterable[ImageLike],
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
    ) -> Iterator[Detections]:
        """Find the objects in many images, reading each only when it is needed.

        Args:
            photos: An image as `predict` takes it, a folder, a video, or an iterable of these.
            score: The minimum score, or `"auto"` for the one that validation chose.
            tile: The side of overlapping tiles to cover the image with, in its own pixels.
                0 takes the image whole. Default: as in training.
            whole_image: Whether to merge the tiles with one pass over the whole image, which
                finds objects that are larger than a tile.
            tta: Whether to merge mirrored and rescaled views, in about six times the time.
            batch_size: The images in each pass. It does not change the results.
            max_detections: The most objects in one image or tile. Reaching it gives a warning.
            proposals: The number of boxes that the RPN passes on. Fewer are quicker.
            classes: The names of the classes to keep. Default: all.
            nms_iou: The overlap above which the weaker of two boxes of one class is dropped.
            agnostic_nms: Whether to drop overlapping boxes of different classes too.
            bgr: Whether arrays and tensors are in OpenCV's channel order.

        Yields:
            The objects of each image or video frame, in order.

        Example:
            >>> counts = {found.path: len(found) for found in detector.predict_each("new_photos")}
        """
        tile, labels = self._tile if tile is None else tile, self._labels(classes)
        if whole_image and not tile:
            raise InputError("--whole-image adds a pass to the tiles, so it needs --tile SIZE.")
        predictor = self._augmented if tta else self._predictor
        if tile:
            predictor = TiledPredictor(predictor, tile, whole_image)
        options = Options(
            self._score(score), max_detections, nms_iou, batch_size, proposals=proposals
        )
        predictor.check(options)
        for batch in batched(read_each(photos, self._reader, bgr), 1 if tile else batch_size):
            with explaining_faults("Try a smaller --batch-size or --image-size, or --tile."):
                results = predictor.predict([photo.pixels for photo in batch], options)
            for photo, found in zip(batch, results, strict=True):
                if labels is not None:
                    found = found[np.isin(found.labels, labels)]
                found = replace(found, path=photo.path, frame=photo.frame, _reader=self._reader)
                yield _suppressed(found, predictor.nms_iou, nms_iou, agnostic_nms)

    @cached_property
    def _augmented(self) -> Predictor:
        if not (
            isinstance(self._saved, SavedModel) and isinstance(self._predictor, TorchPredictor)
        ):
            raise InputError("An exported file has one image size, so --tta needs the checkpoint.")
        return AugmentedPredictor(self._predictor, self._saved.find_views())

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
    groups = np.zeros_like(found.labels) if is_agnostic else found.labels
    kept = batched_nms(*map(torch.from_numpy, (found.boxes, found.scores, groups)), iou)
    return found[kept.sort().values]


def load_saved(
    source: str | Path,
    device: str | torch.device | None,
    image_size: tuple[int, int] | None,
    config: str | Path | None,
    runtime: str | None = None,
    max_detections: int | None = None,
    proposals: int | None = None,
) -> tuple[SavedModel | OnnxPredictor, torch.device]:
    fixed: Any = dict(config=config, image_size=image_size)
    fixed |= dict(max_detections=max_detections, proposals=proposals)
    if is_onnx(source):
        return load_onnx(source, device, runtime, **fixed), torch.device("cpu")
    refuse_runtime(runtime, source)
    chosen = choose_device(device)  # before a download
    return load_model(source, **fixed), chosen
