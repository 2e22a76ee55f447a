"""A trained detector, for use from Python."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import cv2
import numpy as np
import torch
from mmengine.dataset import pseudo_collate

from swin_det.config.caps import cap_of, lift_caps, query_count
from swin_det.config.loading import nested_dicts
from swin_det.constants import DEFAULT_SCORE
from swin_det.data import seams, tiles
from swin_det.data.patches import Patch
from swin_det.data.tiles import Instance
from swin_det.engine.faults import explaining_faults
from swin_det.engine.large_masks import compact_masks
from swin_det.engine.process import choose_device, overriding
from swin_det.errors import InputError
from swin_det.inference.detections import Detections
from swin_det.inference.pixels import ImageLike
from swin_det.inference.saved_model import SavedModel, load_model

from mmdet.datasets.transforms import PackDetInputs

Item = TypeVar("Item")

_MAX_MASK_SIDE = 4096  # mmdet gives each mask a canvas; past this, ours are enlarged after
_LOCKS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # apart, so that a Detector pickles


class CapWarning(UserWarning):
    pass


class Detector:
    """`Detector.load("best.pth").predict("photo.jpg")` gives `Detections`."""

    def __init__(self, saved: SavedModel, device: torch.device) -> None:
        self.classes: tuple[str, ...] = saved.classes
        self._model: Any = saved.model
        self._model.to(device)
        self._reader, self._tile = saved.reader, saved.tile
        self._steps = [*saved.resizing, PackDetInputs()]
        self._test_cfg, self._queries = saved.settings.get("test_cfg"), query_count(saved.settings)
        heads = {name.rpartition(".")[2] for name, _ in self._model.named_modules()}
        self._has_masks = bool(heads & {"mask_head", "panoptic_head"})

    @classmethod
    def load(
        cls,
        checkpoint: str | Path,
        *,
        device: str | torch.device | None = None,
        image_size: tuple[int, int] | None = None,
        config: str | Path | None = None,
        max_detections: int | None = None,
    ) -> "Detector":
        """The device is a GPU if there is one, and the size that of training. `config` is for a
        checkpoint that does not hold its own, or whose model has custom parts."""
        return cls(
            load_model(checkpoint, config, image_size, max_detections), choose_device(device)
        )

    def predict(
        self,
        photo: ImageLike,
        *,
        score: float = DEFAULT_SCORE,
        tile: int | None = None,
        max_detections: int | None = None,
    ) -> Detections:
        """`photo` is a path, a PIL image, or an array of bytes: [H, W], [H, W, 3] RGB, or RGBA.
        `tile` is the side, in the image's pixels, of overlapping tiles to cover it with; the
        default is that of training, and 0 takes the image whole.
        `max_detections` holds for each image or tile; reaching it gives a warning."""
        return next(
            self.predict_each([photo], score=score, tile=tile, max_detections=max_detections)
        )

    def predict_each(
        self,
        photos: Iterable[ImageLike],
        *,
        score: float = DEFAULT_SCORE,
        tile: int | None = None,
        batch_size: int = 1,
        max_detections: int | None = None,
    ) -> Iterator[Detections]:
        """Takes images only as it needs them. The batch size does not change the results."""
        check_options(score, tile, batch_size)
        tile = self._tile if tile is None else tile
        find = partial(self._find, score=score, cap=max_detections)
        for batch in batched(map(self._reader.read, photos), 1 if tile else batch_size):
            with explaining_faults("Try a smaller --batch-size or --image-size, or --tile."):
                found = [_in_tiles(find, batch[0], tile, batch_size)] if tile else find(batch)
            for image, items in zip(batch, found, strict=True):
                yield Detections.of(items, self.classes, image.shape[:2], self._has_masks)

    @torch.no_grad()
    def _find(
        self, images: Sequence[np.ndarray], score: float, cap: int | None
    ) -> list[list[Instance]]:
        samples, inputs = [], list(map(self._packed, images))
        with (
            self._settings(score, cap) as cap,
            compact_masks(self._model, lambda masks, *_: list(masks)),
        ):
            # Padding to a neighbour's size would change an image's features.
            for _, alike in groupby(inputs, lambda item: item["inputs"].shape):
                samples += self._model.test_step(pseudo_collate(list(alike)))
        found = [_unpacked(each, image, score) for each, image in zip(samples, images, strict=True)]
        if cap and any(len(items) >= cap for items in found):
            remedy = "the model's number of queries, which --max-detections cannot raise"
            if cap != self._queries:
                remedy = "and may hold more objects; raise --max-detections (max_detections=)"
            warnings.warn(f"An image reached {cap} detections, {remedy}.", CapWarning, stacklevel=2)
        return [sorted(items, key=lambda item: -item.score)[:cap] for items in found]

    @contextmanager
    def _settings(self, score: float, cap: int | None) -> Iterator[int | None]:
        """The heads read these from their `test_cfg`, so threads take turns. Yields the cap."""
        with _LOCKS.setdefault(self._model, threading.Lock()), ExitStack() as restore:
            test_cfg = deepcopy(self._test_cfg)
            if cap is not None:
                lift_caps(test_cfg, cap, self._queries)
            for module in self._model.modules():
                if (own := getattr(module, "test_cfg", None)) and isinstance(own, dict):
                    settings = deepcopy(_counterpart(own, self._test_cfg, test_cfg))
                    if "score_thr" in settings:  # so that no mask is made for what is then dropped
                        settings["score_thr"] = score
                    restore.enter_context(overriding(module, "test_cfg", settings))
            yield min(
                filter(None, (cap, cap_of(dict(test_cfg=test_cfg)), self._queries)), default=None
            )

    def _packed(self, image: np.ndarray) -> dict[str, Any]:
        height, width = image.shape[:2]
        item: Any = dict(img=self._reader.for_pipeline(image), scale_factor=(1.0, 1.0))
        if (shrink := _MAX_MASK_SIDE / max(height, width)) < 1:
            size = (max(round(width * shrink), 1), max(round(height * shrink), 1))
            item["img"] = cv2.resize(item["img"], size, interpolation=cv2.INTER_AREA)
        item["img_shape"] = item["ori_shape"] = item["img"].shape[:2]
        try:
            for step in self._steps:
                item = step(item)
        except cv2.error as error:
            raise InputError(f"A {width}x{height} image is too thin. Use --tile.") from error
        return item


def _counterpart(node: Any, whole: Any, changed: Any) -> Any:
    """A head holds a copy of one part of the model's settings. Find that part in their new form."""
    pairs = zip(nested_dicts(whole), nested_dicts(changed), strict=True)
    return next((new for old, new in pairs if old == node), node)


def _in_tiles(
    find: Callable[..., list[list[Instance]]], image: np.ndarray, side: int, batch_size: int
) -> list[Instance]:
    cover = tiles.cover(image.shape[0], image.shape[1], side)
    crops = (image[top:bottom, left:right] for left, top, right, bottom in cover)
    return seams.join(cover, [each for batch in batched(crops, batch_size) for each in find(batch)])


def _unpacked(sample: Any, image: np.ndarray, score: float) -> list[Instance]:
    found = sample.pred_instances
    (height, width), (seen_height, seen_width) = image.shape[:2], sample.ori_shape
    across, down = width / seen_width, height / seen_height
    boxes = (found.bboxes.cpu().numpy() * ([across, down] * 2)).clip(0, [width, height] * 2)
    masks = found.get("masks", [None] * len(found))
    rows = zip(boxes, found.scores.tolist(), found.labels.tolist(), masks, strict=True)

    def patch(mask: Any) -> Patch | None:
        mask = Patch.of(mask.cpu().numpy()) if isinstance(mask, torch.Tensor) else mask
        return mask and mask.scaled(across, down)

    return [Instance(*row[:3], patch(row[3])) for row in rows if np.float32(row[1]) >= score]


def check_options(score: float, tile: int | None, batch_size: int) -> None:
    if not 0 <= score <= 1:
        raise InputError(f"The minimum score is from 0 to 1, not {score}.")
    if tile:
        tiles.check_side(tile)
    if batch_size < 1:
        raise InputError(f"The batch size is 1 or more, not {batch_size}.")


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
