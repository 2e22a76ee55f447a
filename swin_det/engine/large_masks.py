"""Predict masks without a canvas of the image's size for each.

mmdet returns [objects, height, width], which is 10 GB for 300 objects on 35 megapixels.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from math import prod
from typing import Any

from torch import Tensor

from swin_det.data.patches import Patch
from swin_det.engine.process import overriding
from swin_det.plugin.mask_head import pasted_masks

from mmdet.evaluation import DumpDetResults
from mmdet.models.roi_heads.mask_heads import FCNMaskHead

Keep = Callable[[Iterator[Patch], int, int], list[Any]]  # takes the image's height and width too

_MAX_CANVAS_BYTES = 2**27
_MAX_WHOLE_IMAGE_PIXELS = 2**21  # a head such as Mask2Former's holds several floats for each


class DumpResults(DumpDetResults):
    """mmdet's, which also takes masks that are RLE already."""

    def process(self, data_batch: Any, data_samples: Any) -> None:
        for sample in data_samples:
            found = dict(sample.get("pred_instances", {}))
            if not isinstance(found.get("masks"), list):
                super().process(data_batch, [sample])
                continue
            masks = found.pop("masks")
            super().process(data_batch, [sample | dict(pred_instances=found)])
            self.results[-1]["pred_instances"]["masks"] = masks


def as_rle(patches: Iterator[Patch], height: int, width: int) -> list[dict[str, Any]]:
    return [each.to_rle(height, width) for each in patches]


@contextmanager
def compact_masks(model: Any, keep: Keep) -> Iterator[None]:
    """On a large image, `pred_instances.masks` is what `keep` makes of them, one after another."""
    heads = [module for module in model.modules() if isinstance(module, FCNMaskHead)]
    with ExitStack() as stack:
        for head in heads:
            paste = partial(_paste, head, head._predict_by_feat_single, keep)
            stack.enter_context(overriding(head, "_predict_by_feat_single", paste))
        if not heads and any(hasattr(model, name) for name in ("mask_head", "panoptic_head")):
            stack.enter_context(
                overriding(model, "predict", partial(_enlarge, model.predict, keep))
            )
        yield


def _paste(head: Any, mmdets: Callable[..., Tensor], keep: Keep, **call: Any) -> Any:
    """The same masks as mmdet's, each computed within its box only."""
    height, width = call["img_meta"]["ori_shape"][:2]
    is_large = len(call["bboxes"]) * height * width > _MAX_CANVAS_BYTES
    # mmdet's fails on a box that is off the image, as QueryInst's may be.
    boxes = call["bboxes"] / call["bboxes"].new_tensor(call["img_meta"]["scale_factor"]).repeat(2)
    is_off = (boxes[:, 2:] < 0).any() or (boxes[:, :2] > boxes.new_tensor([width, height])).any()
    if not (is_large or is_off) or (masks := pasted_masks(head, call)) is None:
        return mmdets(**call)
    return keep((Patch.of(mask.cpu().numpy(), *corner) for mask, *corner in masks), height, width)


def _enlarge(predict: Callable[..., Any], keep: Keep, inputs: Tensor, samples: Any) -> Any:
    """For heads whose masks cover the whole image: predict at the size that the model sees."""
    large = {}
    for number, sample in enumerate(samples):
        size, factors = sample.ori_shape[:2], sample.scale_factor
        if prod(size) > _MAX_WHOLE_IMAGE_PIXELS and max(factors) < 1:
            large[number] = size, factors
            seen = tuple(
                round(side * factor) for side, factor in zip(size, factors[::-1], strict=True)
            )
            sample.set_metainfo(dict(ori_shape=seen, scale_factor=(1.0, 1.0)))
    samples = predict(inputs, samples)
    for number, ((height, width), factors) in large.items():
        found, seen = samples[number].pred_instances, samples[number].ori_shape
        across, down = width / seen[1], height / seen[0]
        found.bboxes = found.bboxes * found.bboxes.new_tensor([across, down] * 2)
        patches = (Patch.of(mask.cpu().numpy()).scaled(across, down) for mask in found.masks)
        found.masks = keep(patches, height, width)
        samples[number].set_metainfo(dict(ori_shape=(height, width), scale_factor=factors))
    return samples
