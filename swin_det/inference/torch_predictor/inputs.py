"""Images as the batches that an mmdet model takes."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import cv2
import numpy as np
import torch

from swin_det.errors import InputError
from swin_det.inference.pixels import PixelReader
from swin_det.inference.torch_predictor.saved_model import SavedModel

from mmcv.image import rescale_size
from mmdet.datasets.transforms import PackDetInputs, Resize
from mmdet.structures import DetDataSample

Batch = dict[str, list[Any]]  # as a data loader gives it: "inputs" and "data_samples"

UNRESIZED = "is_unresized"  # marks a sample whose image is yet to be brought to its `img_shape`
_SAMPLE_FACTS = (*PackDetInputs().meta_keys, UNRESIZED)


def packed(saved: SavedModel, image: np.ndarray, may_defer: bool = False) -> dict[str, Any]:
    """Return what the test pipeline would make of the image. With `may_defer`, enlarging it
    is left to the batched heads, which spares the host that work and a larger upload."""
    size, pixels = image.shape[:2], _as_loaded(image, saved.reader)
    item: Any = dict(img=pixels, img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0))
    steps = saved.resizing
    if may_defer and (enlarged := _plain_enlargement(steps, pixels)):
        factors, steps = (enlarged[1] / size[1], enlarged[0] / size[0]), ()
        item |= {"img_shape": enlarged, "scale_factor": factors, UNRESIZED: True}
    try:
        for step in steps:
            item = step(item)
    except cv2.error as error:
        raise InputError(f"A {size[1]}x{size[0]} image is too thin. Use --tile.") from error
    # mmdet's packing would reorder the pixels at once, which a GPU does in less time.
    pixels = np.ascontiguousarray(np.atleast_3d(item.pop("img")))
    sample = DetDataSample(metainfo={key: item[key] for key in _SAMPLE_FACTS if key in item})
    return dict(inputs=torch.from_numpy(pixels).permute(2, 0, 1), data_samples=sample)


def _as_loaded(pixels: np.ndarray, reader: PixelReader) -> np.ndarray:
    """Return what the reader gave, as the pipeline's first step would have loaded it."""
    if reader.color_type == "grayscale":
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    elif (channels := pixels.shape[2]) > 1:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR if channels == 3 else cv2.COLOR_RGBA2BGRA)
    return pixels.astype(np.float32) if reader.to_float32 else pixels


def _plain_enlargement(steps: Sequence[Any], pixels: np.ndarray) -> tuple[int, int] | None:
    """Return the new height and width, if the steps only enlarge these bytes bilinearly."""
    if pixels.dtype != np.uint8 or list(map(type, steps)) != [Resize]:
        return None
    (step,), (height, width) = steps, pixels.shape[:2]
    if not step.scale or (step.backend, step.interpolation) != ("cv2", "bilinear"):
        return None
    across, down = rescale_size((width, height), step.scale) if step.keep_ratio else step.scale
    return (down, across) if across > width and down > height else None


def planar(image: torch.Tensor) -> torch.Tensor:
    """Return it contiguous, as mmdet's pipeline does. numpy reorders bytes in half the time."""
    if image.is_contiguous() or not image.is_cpu:
        return image
    return torch.from_numpy(np.ascontiguousarray(image.numpy()))


def of_equal_shapes(batch: Batch) -> Iterator[Batch]:
    """Split a batch where the images' shape changes. Padding an image to its neighbour's size would
    change its features, and so make the results depend on the batch size."""
    if not is_plain(batch):
        yield batch
        return
    pairs = zip(batch["inputs"], batch["data_samples"], strict=True)
    for _, alike in groupby(pairs, lambda pair: (pair[0].shape, pair[1].get(UNRESIZED))):
        inputs, samples = zip(*alike, strict=True)
        yield dict(inputs=list(inputs), data_samples=list(samples))


def is_plain(batch: Any) -> bool:
    """Return whether it has one tensor for each image, and nothing that a custom part added."""
    if not (isinstance(batch, dict) and batch.keys() == {"inputs", "data_samples"}):
        return False
    return isinstance(batch["inputs"], list) and all(map(torch.is_tensor, batch["inputs"]))
