"""Trace a backbone or a detector into an ONNX graph whose sizes are free."""

import warnings
from io import BytesIO
from typing import Any, cast

import torch
from torch import Tensor, nn

from swin_det.compat.torch_onnx_unflatten import UnflattenAsReshape
from swin_det.data.depth import ValueRange
from swin_det.export.checks import in_range, noise_images
from swin_det.export.rcnn_graph import RcnnGraph
from swin_det.models.trunk import SwinTrunk

_OPSET = 17  # the first with LayerNormalization
_TRACED_SIZE = (200, 264)


def backbone_to_onnx(backbone: SwinTrunk) -> bytes:
    stages = sorted(backbone.spec.out_indices)
    axes = {"images": {0: "batch", 2: "height", 3: "width"}}
    axes |= {f"stage{n}": {0: "batch", 2: f"height{n}", 3: f"width{n}"} for n in stages}
    return _traced(backbone, torch.zeros(2, backbone.spec.in_channels, *_TRACED_SIZE), axes)


def detector_to_onnx(model: Any, value_range: ValueRange | None = None) -> bytes:
    axes = {"image": {2: "height", 3: "width"}}
    axes |= {name: {0: "objects"} for name in ("boxes", "scores", "labels")}
    if model.roi_head.with_mask:
        axes["masks"] = {0: "objects", 1: "height", 2: "width"}
    image = noise_images(1, model.backbone.spec.in_channels, _TRACED_SIZE) * 255
    return _traced(RcnnGraph(model, value_range).eval(), in_range(image, value_range), axes)


def _traced(module: nn.Module, example: Tensor, axes: dict[str, dict[int, str]]) -> bytes:
    """`axes` names the input and then the outputs, each with its free axes."""
    names, file = list(axes), cast(Any, BytesIO())
    # The tracer warns of every size that it sees read; the checks show whether any was frozen.
    with warnings.catch_warnings(), torch.no_grad(), UnflattenAsReshape():
        warnings.simplefilter("ignore")
        ends: Any = dict(input_names=names[:1], output_names=names[1:], dynamic_axes=axes)
        torch.onnx.export(module, (example,), file, **ends, opset_version=_OPSET, dynamo=False)
    return file.getvalue()
