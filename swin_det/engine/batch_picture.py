"""Draw the first training samples as the model gets them, augmented and with their labels."""

from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner
from PIL import Image

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.media.bit_depth import range_of, to_bytes
from swin_det.data.media.images import three_channels
from swin_det.files import replacing
from swin_det.reporting.overlay import Shape, draw_shapes, in_grid
from swin_det.work_folder import BATCHES

from mmdet.structures.bbox import get_box_tensor

_SAMPLES, _COLUMNS, _SIDE = 8, 4, 360


class BatchPictureHook(Hook):
    def __init__(self) -> None:
        self._pictures: list[Image.Image] = []

    @master_only
    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        wanted = _SAMPLES - len(self._pictures)
        # A semi-supervised batch is a dict of branches.
        if wanted <= 0 or not isinstance(data_batch.get("inputs"), list):
            return
        classes = runner.train_dataloader.dataset.metainfo.get("classes") or ()
        samples = zip(data_batch["inputs"][:wanted], data_batch["data_samples"], strict=False)
        self._pictures += [_drawn(*sample, classes) for sample in samples]
        if len(self._pictures) == _SAMPLES or self.is_last_train_iter(runner):
            with replacing(Path(runner.work_dir, BATCHES)) as file:
                in_grid(self._pictures, _COLUMNS).save(file, "PNG")


def _drawn(image: Any, sample: Any, classes: tuple[str, ...]) -> Image.Image:
    """`image` is [channels, H, W], blue first."""
    pixels = three_channels(image.permute(1, 2, 0).numpy())[..., ::-1]
    is_bytes = pixels.min() >= 0 and 1 < pixels.max() <= 255
    pixels = pixels.astype(np.uint8) if is_bytes else to_bytes(pixels, range_of([pixels]))
    truth: Any = sample.get("gt_instances") or {}
    shapes = []
    boxes = get_box_tensor(truth.bboxes).tolist() if "bboxes" in truth else []
    for index, box in enumerate(boxes):
        label = int(truth.labels[index])
        shape = Shape(box, label, classes[label] if label < len(classes) else str(label))
        mask = truth.masks[index].to_ndarray()[0] if "masks" in truth else None
        shapes.append(shape if mask is None else shape._replace(mask=CroppedMask.of(mask)))
    return draw_shapes(pixels, shapes, _SIDE)
