"""Trace a backbone or a detector into an ONNX graph whose sizes are free."""

import warnings
from io import BytesIO
from typing import Any, cast

import torch
from torch import Tensor, nn

from swin_det.compat.torch_fixes import UnflattenAsReshape
from swin_det.data.media.bit_depth import ValueRange
from swin_det.export.checks import in_range, noise_images, noise_photo
from swin_det.export.end_to_end import EndToEndGraph
from swin_det.export.rcnn_graph import RcnnGraph
from swin_det.models.trunk import SwinTrunk
from swin_det.predictor.saved_model import SavedModel

_OPSET = 17  # the first with LayerNormalization
_TRACED_SIZE = (200, 264)


def backbone_to_onnx(backbone: SwinTrunk) -> bytes:
    stages = sorted(backbone.spec.out_indices)
    axes = {"images": {0: "batch", 2: "height", 3: "width"}}
    axes |= {f"stage{n}": {0: "batch", 2: f"height{n}", 3: f"width{n}"} for n in stages}
    return _traced(backbone, axes, torch.zeros(2, backbone.spec.in_channels, *_TRACED_SIZE))


def detector_to_onnx(model: Any, value_range: ValueRange | None = None) -> bytes:
    axes = {"image": {2: "height", 3: "width"}} | _detection_axes(model)
    image = noise_images(1, model.backbone.spec.in_channels, _TRACED_SIZE) * 255
    return _traced(RcnnGraph(model, value_range).eval(), axes, in_range(image, value_range))


def end_to_end_to_onnx(saved: SavedModel) -> bytes:
    axes = {"image": {0: "height", 1: "width"}, "score": {}} | _detection_axes(saved.model)
    image = torch.from_numpy(noise_photo(saved.reader, _TRACED_SIZE))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.script")  # deprecated, with the tracer
        graph = EndToEndGraph(saved).eval()
    return _traced(graph, axes, image, torch.tensor(0.0))


def _detection_axes(model: Any) -> dict[str, dict[int, str]]:
    axes = {name: {0: "objects"} for name in ("boxes", "scores", "labels")}
    return axes | (
        {"masks": {0: "objects", 1: "height", 2: "width"}} if model.roi_head.with_mask else {}
    )


def _traced(module: nn.Module, axes: dict[str, dict[int, str]], *inputs: Tensor) -> bytes:
    """`axes` names the inputs and then the outputs, each with its free axes."""
    names, file = list(axes), cast(Any, BytesIO())
    ends: Any = dict(input_names=names[: len(inputs)], output_names=names[len(inputs) :])
    # The tracer warns of every size that it sees read; the checks show whether any was frozen.
    with warnings.catch_warnings(), torch.no_grad(), UnflattenAsReshape():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module, inputs, file, **ends, dynamic_axes=axes, opset_version=_OPSET, dynamo=False
        )
    return file.getvalue()
