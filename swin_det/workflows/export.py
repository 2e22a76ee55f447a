"""Write a backbone or a detector as ONNX, and keep the file only if it computes what torch does."""

import json
import warnings
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.registry import DefaultScope
from torch import Tensor, nn

from swin_det.compat.torch_onnx_unflatten import UnflattenAsReshape
from swin_det.errors import InputError, RunError, import_extra
from swin_det.inference.rcnn_graph import RcnnGraph, require_exportable
from swin_det.models.trunk import SwinTrunk
from swin_det.weights.checkpoint import replacing
from swin_det.workflows.config import blaming, is_config, load_config
from swin_det.workflows.saved_model import SavedModel, load_model

from mmdet.registry import MODELS
from mmdet.structures import DetDataSample

PARTS = ("backbone", "detector")
_OPSET = 17  # the first with LayerNormalization
_TRACED_SIZE = (200, 264)
_CHECKED_SIZES = ((224, 448), (331, 157))  # the sides of the second are primes
_MAP_TOLERANCE = 1e-3  # of a map's largest value
_BOX_TOLERANCE, _SCORE_TOLERANCE, _MASK_TOLERANCE = 0.1, 1e-3, 0.01  # pixels; score; of a mask
_LEAST_AGREEMENT = 0.9  # rounding may tip an NMS or a tie the other way


def export(
    source: str | Path,
    target: str | Path,
    part: str | None = None,
    config: str | Path | None = None,
) -> str:
    """`source` is a config or a checkpoint. Return what was written and checked."""
    onnx, runtime = import_extra("onnx", "onnx"), import_extra("onnxruntime", "onnx")
    target, part = Path(target).expanduser(), part or PARTS[not is_config(source)]
    if target.suffix.lower() != ".onnx" or part not in PARTS:
        raise InputError(
            f"Export a backbone or a detector to a file that ends in .onnx, not {target}."
        )
    saved = _from_config(source, part) if is_config(source) else load_model(source, config)
    model: Any = saved.model
    if part == "detector":
        require_exportable(model)
    if not isinstance(model.backbone, SwinTrunk):
        raise InputError(
            f"{type(model.backbone).__name__} cannot be exported: it is not a SwinBackbone."
        )

    graph = onnx.load_from_string(
        backbone_to_onnx(model.backbone) if part == "backbone" else _detector_to_onnx(model)
    )
    if part == "detector":
        size = next((step.scale for step in saved.resizing if getattr(step, "scale", None)), None)
        onnx.helper.set_model_props(
            graph, dict(classes=json.dumps(saved.classes), image_size=json.dumps(size))
        )
    if foreign := {node.op_type for node in graph.graph.node if node.domain not in ("", "ai.onnx")}:
        raise RunError(f"The export has operators outside the standard: {', '.join(foreign)}.")
    onnx.checker.check_model(graph)
    contents = graph.SerializeToString()
    verdict = (_check_backbone if part == "backbone" else _check_detector)(model, contents, runtime)
    with blaming(f"Cannot write {target}"):
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as file:
            file.write(contents)
    sizes = " and ".join(f"{height}x{width}" for height, width in _CHECKED_SIZES)
    return f"Wrote the {part} to {target}. In onnxruntime at {sizes}, {verdict}."


def _from_config(source: str | Path, part: str) -> SavedModel:
    cfg = load_config(source)
    if cfg.get("load_from"):
        return load_model(cfg.load_from, source)
    with (
        blaming(f"Cannot build the model of {source}"),
        DefaultScope.overwrite_default_scope("mmdet"),
    ):
        model = MODELS.build(cfg.model).eval()
    if part == "detector":
        require_exportable(model)
        raise InputError(
            f"A config's heads are untrained. Export a checkpoint of {source}, or --part backbone."
        )
    if not cfg.model.backbone.get("init_cfg"):
        warnings.warn(
            f"{source} names no pretrained weights; the backbone's are random.", stacklevel=2
        )
    model.backbone.init_weights()
    return SavedModel(model, [], (), {})


def backbone_to_onnx(backbone: SwinTrunk) -> bytes:
    stages = sorted(backbone.spec.out_indices)
    axes = {"images": {0: "batch", 2: "height", 3: "width"}}
    axes |= {f"stage{n}": {0: "batch", 2: f"height{n}", 3: f"width{n}"} for n in stages}
    return _traced(backbone, torch.zeros(2, backbone.spec.in_channels, *_TRACED_SIZE), axes)


def _detector_to_onnx(model: Any) -> bytes:
    axes = {"image": {2: "height", 3: "width"}} | {
        name: {0: "objects"} for name in ("boxes", "scores", "labels")
    }
    if model.roi_head.with_mask:
        axes["masks"] = {0: "objects", 1: "height", 2: "width"}
    return _traced(RcnnGraph(model).eval(), _picture(1, 3, _TRACED_SIZE) * 255, axes)


def _traced(module: nn.Module, example: Tensor, axes: dict[str, dict[int, str]]) -> bytes:
    """`axes` names the input and then the outputs, each with its free axes."""
    names, file = list(axes), BytesIO()
    # The tracer warns of every size that it sees read; the checks show whether any was frozen.
    with warnings.catch_warnings(), torch.no_grad(), UnflattenAsReshape():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            (example,),
            file,  # type: ignore[arg-type]
            input_names=names[:1],
            output_names=names[1:],
            dynamic_axes=axes,
            opset_version=_OPSET,
            dynamo=False,
        )
    return file.getvalue()


def _picture(batch: int, channels: int, size: tuple[int, int]) -> Tensor:
    """Blobs and grain from 0 to 1, so that no two places score alike."""
    generator = torch.Generator().manual_seed(sum(size))
    blobs = F.interpolate(
        torch.rand(batch, channels, 9, 9, generator=generator), size, mode="bilinear"
    )
    return 0.8 * blobs + 0.2 * torch.rand(batch, channels, *size, generator=generator)


def _run(session: Any, example: Tensor) -> list[np.ndarray]:
    try:
        return session.run(None, {session.get_inputs()[0].name: example.numpy()})
    except Exception as error:  # onnxruntime's errors share no other base
        raise _mismatch(example, f"it fails: {error}") from error


def _mismatch(example: Tensor, detail: str) -> RunError:
    return RunError(
        f"The export is wrong for an input of {list(example.shape)}, and was not kept; {detail}."
    )


@torch.no_grad()
def _check_backbone(model: Any, contents: bytes, runtime: Any) -> str:
    session, worst = runtime.InferenceSession(contents, providers=["CPUExecutionProvider"]), 0.0
    for batch, size in zip((1, 3), _CHECKED_SIZES, strict=True):
        images = _picture(batch, model.backbone.spec.in_channels, size) * 4 - 2
        for actual, expected in zip(_run(session, images), model.backbone(images), strict=True):
            if actual.shape != expected.shape:
                raise _mismatch(
                    images, f"a map is {list(actual.shape)}, not {list(expected.shape)}"
                )
            error = float(np.abs(actual - expected.numpy()).max() / expected.abs().max().item())
            if not error <= _MAP_TOLERANCE:
                raise _mismatch(images, f"a map is off by {error:.2g} of its largest value")
            worst = max(worst, error)
    return f"with batches of 1 and 3, it is within {worst:.1g} of torch"


@torch.no_grad()
def _check_detector(model: Any, contents: bytes, runtime: Any) -> str:
    """Against mmdet's own prediction, with no score threshold: else both might find nothing."""
    options, zero = (
        runtime.SessionOptions(),
        runtime.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32)),
    )
    options.add_initializer("least_score", zero)
    session = runtime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])
    model.roi_head.test_cfg.score_thr = 0.0
    agreed = total = 0
    for size in _CHECKED_SIZES:
        image = (_picture(1, 3, size) * 255).round()
        sample = DetDataSample(
            metainfo=dict(img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0))
        )
        (result,) = model.test_step(dict(inputs=[image[0].flip(0)], data_samples=[sample]))
        actual, expected = _run(session, image), result.pred_instances.numpy()
        matched, most = _agreeing(actual, expected), max(len(expected), len(actual[0]), 1)
        if matched < _LEAST_AGREEMENT * most:
            raise _mismatch(image, f"{matched} of {most} detections equal torch's")
        agreed, total = agreed + matched, total + most
    return f"{agreed} of {total} detections equal torch's"


def _agreeing(actual: list[np.ndarray], expected: Any) -> int:
    boxes, scores, labels, *masks = actual
    is_same = (  # [expected, actual]
        (np.abs(expected.bboxes[:, None] - boxes).max(2) <= _BOX_TOLERANCE)
        & (np.abs(expected.scores[:, None] - scores) <= _SCORE_TOLERANCE)
        & (expected.labels[:, None] == labels)
    )
    for row, column in np.argwhere(is_same) if masks else ():
        ours, theirs = masks[0][column], expected.masks[row]
        is_same[row, column] = (
            ours.shape == theirs.shape
            and (ours != theirs).sum() <= _MASK_TOLERANCE * theirs.sum() + 1
        )
    return int(is_same.any(1).sum())
