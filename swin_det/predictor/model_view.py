"""A view of a model for one prediction: the same weights, with other settings.

mmdet's heads take their settings from an attribute, and not as arguments. A view is a shallow copy
of the modules on the way to those heads. The model itself never changes, so threads can share it.
"""

from collections.abc import Callable, Iterator
from copy import copy
from functools import cache
from typing import Any

from torch import nn

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.plugin.mask_head import pasted_masks

from mmdet.models.roi_heads.mask_heads import FCNMaskHead

# Takes an image's masks one after another, and its height and width.
MaskEncoder = Callable[[Iterator[CroppedMask], int, int], list[Any]]
# From a head's `test_cfg` to the one to predict with
SettingsChange = Callable[[dict[str, Any]], dict[str, Any]]

_MAX_CANVAS_BYTES = 2**27


def view_of(module: Any, change: SettingsChange | None, encode: MaskEncoder | None) -> Any:
    """Return a view whose heads have changed settings, and give a large image's masks as `encode`
    makes them. A module with nothing to change is returned as it is."""
    children = {
        name: None if child is None else view_of(child, change, encode)
        for name, child in module._modules.items()
    }
    attributes: dict[str, Any] = {}
    if any(child is not module._modules[name] for name, child in children.items()):
        attributes["_modules"] = children
    if change and isinstance(settings := vars(module).get("test_cfg"), dict):
        attributes["test_cfg"] = change(settings)
    if encode and isinstance(module, FCNMaskHead):
        attributes["encode_masks"] = encode
    if not attributes:
        return module
    view = copy(module)
    vars(view).update(attributes)
    if "encode_masks" in attributes:
        view.__class__ = _with_cropped_masks(module.__class__)
    return view


@cache
def _with_cropped_masks(head: type[nn.Module]) -> type[nn.Module]:
    return type(head.__name__, (_CroppedMasks, head), {})


class _CroppedMasks:
    """mmdet returns [objects, height, width], which is 10 GB for 300 objects on 35 megapixels.
    These are the same masks, each computed within its box only."""

    encode_masks: MaskEncoder

    def _predict_by_feat_single(self, **call: Any) -> Any:
        height, width = call["img_meta"]["ori_shape"][:2]
        is_large = len(call["bboxes"]) * height * width > _MAX_CANVAS_BYTES
        # mmdet's fails on a box that is NaN, or off the image, as QueryInst's may be.
        tensor = call["bboxes"].new_tensor
        boxes = call["bboxes"] / tensor(call["img_meta"]["scale_factor"]).repeat(2)
        is_off = (boxes[:, 2:] < 0).any() or (boxes[:, :2] > tensor([width, height])).any()
        is_odd = is_off or not boxes.isfinite().all()
        masks = pasted_masks(self, call) if is_large or is_odd else None
        if masks is None:
            return super()._predict_by_feat_single(**call)  # type: ignore[misc]
        cropped = (CroppedMask.of(mask.cpu().numpy(), *corner) for mask, *corner in masks)
        return self.encode_masks(cropped, height, width)
