"""Validate and test in tiles, as `predict --tile` does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData

from swin_det.config.data import datasets_of
from swin_det.config.trained import resizing_steps
from swin_det.data import seams, tiles
from swin_det.data.patches import Patch
from swin_det.data.splits import Phase
from swin_det.engine.process import overriding


@contextmanager
def in_tiles(model: Any, cfg: Config, phase: Phase) -> Iterator[None]:
    """Does nothing unless the phase's data set gives whole images."""
    dataset = next(iter(datasets_of(cfg, phase)), {})
    if not dataset.get("tile"):
        yield
        return
    with DefaultScope.overwrite_default_scope("mmdet"):
        prepare = Compose([*resizing_steps(dataset), dict(type="PackDetInputs")])
    name = f"{phase}_step"
    with overriding(model, name, partial(_step, getattr(model, name), prepare, dataset["tile"])):
        yield


def _step(step: Callable[..., Any], prepare: Compose, side: int, batch: Any) -> list[Any]:
    for image, sample in zip(batch["inputs"], batch["data_samples"], strict=True):
        height, width = image.shape[:2]
        cover, found = tiles.cover(height, width, side), []
        for left, top, right, bottom in cover:
            crop = image[top:bottom, left:right].contiguous().numpy()
            sizes = dict(
                img_shape=crop.shape[:2], ori_shape=crop.shape[:2], scale_factor=(1.0, 1.0)
            )
            (result,) = step(pseudo_collate([prepare(dict(img=crop, **sizes))]))
            found.append(_instances(result.pred_instances, crop.shape[0], crop.shape[1]))
        joined = seams.join(cover, found)
        sample.pred_instances = InstanceData(
            bboxes=torch.tensor(np.reshape([item.box for item in joined], (-1, 4))).float(),
            scores=torch.tensor([item.score for item in joined]),
            labels=torch.tensor([item.label for item in joined], dtype=torch.long),
        )
        if "masks" in result.pred_instances:
            sample.pred_instances.masks = [i.patch.to_rle(height, width) for i in joined if i.patch]
    return batch["data_samples"]


def _instances(found: InstanceData, height: int, width: int) -> list[tiles.Instance]:
    def patch(mask: Any) -> Patch | None:
        if isinstance(mask, torch.Tensor):
            return Patch.of(mask.cpu().numpy())
        return mask and Patch.decode(mask, height, width)

    boxes = found.bboxes.float().cpu().numpy().clip(0, (width, height) * 2)
    patches = map(patch, found.get("masks", [None] * len(found)))
    return list(map(tiles.Instance, boxes, found.scores.tolist(), found.labels.tolist(), patches))
