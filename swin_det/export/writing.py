"""Write a backbone or a detector as ONNX, and keep the file only if it computes what torch does."""

import json
import warnings
from pathlib import Path
from typing import Any

from swin_det.config.loading import is_config, load_config
from swin_det.config.model import build_for_inference
from swin_det.constants import EXPORT_PARTS
from swin_det.errors import InputError, RunError, import_extra
from swin_det.export.checks import CHECKED_SIZES, check_backbone, check_detector
from swin_det.export.rcnn_graph import require_exportable
from swin_det.export.tracing import backbone_to_onnx, detector_to_onnx
from swin_det.files import replacing
from swin_det.inference.saved_model import SavedModel, load_model
from swin_det.models.trunk import SwinTrunk


def export(
    source: str | Path,
    target: str | Path,
    part: str | None = None,
    config: str | Path | None = None,
) -> str:
    """`source` is a config or a checkpoint. Return what was written and checked."""
    onnx, runtime = import_extra("onnx", "onnx"), import_extra("onnxruntime", "onnx")
    target, part = Path(target).expanduser(), part or EXPORT_PARTS[not is_config(source)]
    if target.suffix.lower() != ".onnx" or part not in EXPORT_PARTS:
        raise InputError(f"Export a backbone or a detector to a .onnx file, not to {target}.")
    saved = _from_config(source, part) if is_config(source) else load_model(source, config)
    model: Any = saved.model
    if part == "detector":
        require_exportable(model)
    if not isinstance(model.backbone, SwinTrunk):
        raise InputError(f"Only a SwinBackbone exports, not a {type(model.backbone).__name__}.")

    value_range, is_backbone = saved.reader.value_range, part == "backbone"
    traced = (
        backbone_to_onnx(model.backbone) if is_backbone else detector_to_onnx(model, value_range)
    )
    graph = onnx.load_from_string(traced)
    metadata: dict[str, Any] = {
        k: v for k, v in dict(value_range=value_range, tile=saved.tile).items() if v
    }
    if part == "detector":
        size = next((step.scale for step in saved.resizing if getattr(step, "scale", None)), None)
        metadata |= dict(classes=saved.classes, image_size=size)
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    if foreign := {node.op_type for node in graph.graph.node if node.domain not in ("", "ai.onnx")}:
        raise RunError(f"The export has operators outside the standard: {', '.join(foreign)}.")
    onnx.checker.check_model(graph)
    contents = graph.SerializeToString()
    if is_backbone:
        verdict = check_backbone(model, contents, runtime)
    else:
        verdict = check_detector(model, contents, runtime, value_range)
    with replacing(target) as file:
        file.write(contents)
    sizes = " and ".join(f"{height}x{width}" for height, width in CHECKED_SIZES)
    return f"Wrote the {part} to {target}. In onnxruntime at {sizes}, {verdict}."


def _from_config(source: str | Path, part: str) -> SavedModel:
    cfg = load_config(source)
    if cfg.get("load_from"):
        return load_model(cfg.load_from, source)
    model = build_for_inference(cfg, source)
    if part == "detector":
        require_exportable(model)
        raise InputError("A config's heads are untrained. Export a checkpoint, or --part backbone.")
    if not cfg.model.backbone.get("init_cfg"):
        warnings.warn(f"{source} names no pretrained weights; random ones are used.", stacklevel=2)
    model.backbone.init_weights()
    return SavedModel(model, [], (), [], cfg.model)
