"""Trace a backbone or a detector into an ONNX graph whose sizes are free."""

import warnings
from io import BytesIO
from typing import Any, cast

import numpy as np
import onnx
import onnx_ir
import torch
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants
from torch import Tensor, nn

from swin_det.compat.torch_fixes import UnflattenAsReshape
from swin_det.config.limits import final_settings
from swin_det.export.backbone_graph import BackboneGraph
from swin_det.export.checks import MIN_SCORE, in_range, noise_images, noise_photo
from swin_det.export.detector_graph import DetectorGraph, EndToEndGraph
from swin_det.export.exportable import has_masks
from swin_det.inference.onnx_predictor import UNPASTED
from swin_det.inference.torch_predictor.saved_model import SavedModel
from swin_det.models.trunk import SwinTrunk

Axes = dict[str, dict[int, str]]

_OPSET = 17  # the first with LayerNormalization
_TRACED_SIZE = (200, 264)


def backbone_to_onnx(backbone: SwinTrunk) -> onnx.ModelProto:
    stages = sorted(backbone.spec.out_indices)
    axes = {"images": {0: "batch", 2: "height", 3: "width"}}
    axes |= {f"stage{n}": {0: "batch", 2: f"height{n}", 3: f"width{n}"} for n in stages}
    images = torch.zeros(2, backbone.spec.in_channels, *_TRACED_SIZE)
    return _traced(BackboneGraph(backbone), axes, images)


def detector_to_onnx(saved: SavedModel) -> onnx.ModelProto:
    """The minimum score is an input while the graph is simplified, so that it stays a constant of
    its own, which the check can replace."""
    value_range, settings = saved.reader.value_range, final_settings(saved.settings.test_cfg)
    image = in_range(noise_images(1, saved.reader.channels, _TRACED_SIZE) * 255, value_range)
    inputs = {"image": {2: "height", 3: "width"}, MIN_SCORE: {}}
    graph = _detector_traced(
        DetectorGraph(saved, value_range), saved, inputs, image, torch.zeros(1)
    )
    del graph.graph.input[1]
    threshold = np.array([next(iter(settings)).get("score_thr", 0)], np.float32)
    graph.graph.initializer.append(onnx.numpy_helper.from_array(threshold, MIN_SCORE))
    return graph


def end_to_end_to_onnx(saved: SavedModel) -> onnx.ModelProto:
    image = torch.from_numpy(noise_photo(saved.reader, _TRACED_SIZE))
    inputs = {"image": {0: "height", 1: "width"}, "score": {}}
    return _detector_traced(EndToEndGraph(saved), saved, inputs, image, torch.tensor(0.0))


def _detector_traced(
    module: nn.Module, saved: SavedModel, inputs: Axes, *examples: Tensor
) -> onnx.ModelProto:
    outputs = {name: {0: "objects"} for name in ("boxes", "scores", "labels")}
    if has_masks(saved.model):
        outputs["masks"] = {0: "objects", 1: "height", 2: "width"}
        outputs |= {name: {0: "objects_and_spare"} for name in UNPASTED}
    graph = _traced(module, inputs | outputs, *examples)
    del graph.graph.output[4:]  # they were outputs only to get their names
    return graph


def _traced(module: nn.Module, axes: Axes, *inputs: Tensor) -> onnx.ModelProto:
    """`axes` names the inputs and then the outputs, each with its free axes."""
    names, file = list(axes), cast(Any, BytesIO())
    ends: Any = dict(input_names=names[: len(inputs)], output_names=names[len(inputs) :])
    # The tracer warns of every size that it sees read; the checks show whether any was frozen.
    with warnings.catch_warnings(), torch.no_grad(), UnflattenAsReshape():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            inputs,
            file,
            **ends,
            dynamic_axes=axes,
            opset_version=_OPSET,
            dynamo=False,
        )
    return _simplified(onnx.load_from_string(file.getvalue()))


def _simplified(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Fold constants, and compute each value once. onnxscript's whole `optimize` finds only a few
    nodes more, in ten times the time."""
    model = onnx_ir.from_proto(graph)
    fold_constants(model, onnx_shape_inference=True)
    onnx_ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.IdentityEliminationPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.RemoveUnusedNodesPass(),
    )(model)
    graph = onnx_ir.to_proto(model)
    del graph.graph.value_info[:]  # shapes that were inferred, which each runtime finds itself
    return graph
