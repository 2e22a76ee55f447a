"""Write a backbone or a detector as ONNX, and keep the file only if it computes what torch does."""

import json
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from swin_det.config.limits import max_detections_of
from swin_det.config.loading import is_config, load_config
from swin_det.config.model import build_for_inference
from swin_det.constants import EXPORT_PARTS
from swin_det.errors import InputError, RunError, import_extra
from swin_det.export import checks, tracing
from swin_det.export.end_to_end import size_to_fit
from swin_det.export.rcnn_graph import require_exportable
from swin_det.files import replacing
from swin_det.models.trunk import SwinTrunk
from swin_det.predictor.saved_model import SavedModel, load_model


def export(
    source: str | Path,
    target: str | Path,
    part: str | None = None,
    config: str | Path | None = None,
    image_size: tuple[int, int] | None = None,
    max_detections: int | None = None,
) -> str:
    """`source` is a config or a checkpoint. Return what was written and checked."""
    onnx, runtime = import_extra("onnx", "onnx"), import_extra("onnxruntime", "onnx")
    target = Path(target).expanduser()
    if not part:
        part = "backbone" if is_config(source) else "detector"
    if target.suffix.lower() != ".onnx" or part not in EXPORT_PARTS:
        raise InputError(f"Export a backbone or a detector to a .onnx file, not to {target}.")
    if part == "backbone" and (image_size or max_detections):
        raise InputError("A backbone takes any size, and has no detections. Leave those flags out.")
    load = partial(load_model, image_size=image_size, max_detections=max_detections)
    saved = _from_config(source, part, load) if is_config(source) else load(source, config)
    model: Any = saved.model
    if part != "backbone":
        require_exportable(model)
    if not isinstance(model.backbone, SwinTrunk):
        raise InputError(f"Only a SwinBackbone exports, not a {type(model.backbone).__name__}.")

    value_range, sizes = saved.reader.value_range, list(checks.CHECKED_SIZES)
    check: Callable[[bytes], str]
    if part == "backbone":
        traced = tracing.backbone_to_onnx(model.backbone)
        check = partial(checks.check_backbone, model, runtime=runtime)
    elif part == "detector":
        traced = tracing.detector_to_onnx(model, value_range)
        check = partial(checks.check_detector, saved, runtime=runtime)
    else:
        traced, sizes = tracing.end_to_end_to_onnx(saved), checks.sizes_around(*size_to_fit(saved))
        check = partial(checks.check_end_to_end, saved, sizes=sizes)
    graph, metadata = onnx.load_from_string(traced), _metadata(saved, part)
    onnx.helper.set_model_props(
        graph, {k: json.dumps(v) for k, v in metadata.items() if v is not None}
    )
    if foreign := {node.op_type for node in graph.graph.node if node.domain not in ("", "ai.onnx")}:
        raise RunError(f"The export has operators outside the standard: {', '.join(foreign)}.")
    onnx.checker.check_model(graph)
    verdict = check(contents := graph.SerializeToString())
    with replacing(target) as file:
        file.write(contents)
    where = " and ".join(f"{height}x{width}" for height, width in sizes)
    name = f"{part} detector" if part == "end-to-end" else part
    lines = [f"Wrote the {name} to {target}. In onnxruntime at {where}, {verdict}."]
    if part != "backbone" and saved.tile:
        lines.append(
            f"The model was trained on tiles of {saved.tile} pixels; give the file one at a time."
        )
    if part == "end-to-end" and value_range:
        lines.append("The file takes bytes: scale {:g} to 0 and {:g} to 255.".format(*value_range))
    return "\n".join(lines)


def _metadata(saved: SavedModel, part: str) -> dict[str, Any]:
    facts: dict[str, Any] = dict(value_range=saved.reader.value_range, tile=saved.tile)
    if part != "backbone":
        size = next((step.scale for step in saved.resizing if getattr(step, "scale", None)), None)
        facts |= dict(classes=saved.classes, image_size=size, score_threshold=saved.threshold)
    if part == "end-to-end":
        facts |= dict(
            category_ids=saved.category_ids,
            nms_iou=saved.settings.test_cfg.rcnn.nms.iou_threshold,
            max_detections=max_detections_of(saved.settings),
            raw_channels=saved.reader.channels if saved.reader.is_raw else None,
        )
    return facts


def _from_config(source: str | Path, part: str, load: Callable[..., SavedModel]) -> SavedModel:
    cfg = load_config(source)
    if cfg.get("load_from"):
        return load(cfg.load_from, source)
    model = build_for_inference(cfg, source)
    if part != "backbone":
        require_exportable(model)
        raise InputError("A config's heads are untrained. Export a checkpoint, or --part backbone.")
    if not cfg.model.backbone.get("init_cfg"):
        warnings.warn(f"{source} names no pretrained weights; random ones are used.", stacklevel=2)
    model.backbone.init_weights()
    return SavedModel(model, cfg.model)
