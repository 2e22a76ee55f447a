"""A view of a model for one prediction: the same weights, with other settings.

mmdet's heads take their settings from an attribute, and not as arguments. A view is a shallow copy
of the modules on the way to those heads. The model itself never changes, so threads can share it.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from copy import copy
from functools import cache
from typing import Any

from torch import nn

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.plugin.amp import gives_predictions, widen
from swin_det.plugin.mask_head import pasted_masks

from mmdet.models.roi_heads.mask_heads import FCNMaskHead

# Takes an image's masks one after another, and its height and width.
MaskEncoder = Callable[[Iterator[CroppedMask], int, int], list[Any]]
# From a head's `test_cfg` to the one to predict with
SettingsChange = Callable[[dict[str, Any]], dict[str, Any]]


def view_of(
    module: Any,
    change: SettingsChange | None,
    encode: MaskEncoder | None,
    widens: bool = False,
    name: str = "",
) -> Any:
    """Return a view of a module. One with nothing to change is returned as it is.

    Args:
        module: The model, or a part of it.
        change: What to do to each head's settings.
        encode: What the RoI heads give their masks through, in place of one tensor.
        widens: Whether the heads return fp32 under mixed precision; see `fp32_predictions`.
        name: The part's name in the model.
    """
    children = {
        key: None if child is None else view_of(child, change, encode, widens, f"{name}.{key}")
        for key, child in module._modules.items()
    }
    attributes: dict[str, Any] = {}
    if any(child is not module._modules[key] for key, child in children.items()):
        attributes["_modules"] = children
    if change and isinstance(settings := vars(module).get("test_cfg"), dict):
        attributes["test_cfg"] = change(settings)
    if encode and isinstance(module, FCNMaskHead):
        attributes["encode_masks"] = encode
    if widens and gives_predictions(name, module):
        attributes["_forward_hooks"] = OrderedDict(module._forward_hooks | {-1: widen})
    if not attributes:
        return module
    view = copy(module)
    vars(view).update(attributes)
    if "encode_masks" in attributes:
        view.__class__ = _with_cropped_masks(module.__class__)
    return view


@cache
def _with_cropped_masks(head: type[nn.Module]) -> type[nn.Module]:
    # The fast paths tell a user's code from ours by its module.
    return type(head.__name__, (_CroppedMasks, head), {"__module__": head.__module__})


class _CroppedMasks:
    """mmdet returns [objects, height, width], which is 10 GB for 300 objects on 35 megapixels.
    These are the same masks, each computed within its box only."""

    encode_masks: MaskEncoder

    def _predict_by_feat_single(self, **call: Any) -> Any:
        masks = pasted_masks(self, call)
        if masks is None:
            return super()._predict_by_feat_single(**call)  # type: ignore[misc]
        return self.encode_masks(masks, *call["img_meta"]["ori_shape"][:2])
