"""Write a backbone or a detector as ONNX, and keep the file only if it computes what torch does."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from swin_det.config.limits import final_settings, max_detections_of, proposal_count
from swin_det.config.loading import is_config, load_config
from swin_det.constants import EXPORT_PARTS
from swin_det.data.labels.source import DataFlag
from swin_det.errors import InputError, RunError
from swin_det.export import checks, on_data, tracing
from swin_det.export.exportable import (
    has_masks,
    has_score_factors,
    plain_resize,
    require_exportable,
    require_stock_structure,
    resizing_of,
)
from swin_det.export.quantizing import quantize
from swin_det.files import writing_to
from swin_det.inference.onnx_file import OnnxFile
from swin_det.inference.onnx_predictor import OnnxPredictor
from swin_det.inference.torch_predictor.saved_model import SavedModel, load_model
from swin_det.log import logger
from swin_det.models.trunk import SwinTrunk
from swin_det.planning.building import build_for_inference
from swin_det.planning.cost import count_parameters
from swin_det.work_folder import new_file


def export(
    source: str | Path,
    target: str | Path,
    part: str | None = None,
    config: str | Path | None = None,
    image_size: tuple[int, int] | None = None,
    max_detections: int | None = None,
    proposals: int | None = None,
    int8: bool = False,
    data: DataFlag = None,
) -> str:
    """`source` is a config or a checkpoint. Return what was written and checked."""
    target = Path(target).expanduser()
    if not part and is_config(source):
        part = "backbone"
    elif not part:
        part = "end-to-end" if int8 else "detector"
    if target.suffix.lower() != ".onnx" or part not in EXPORT_PARTS:
        raise InputError(f"Export a backbone or a detector to a .onnx file, not to {target}.")
    if part == "backbone" and (image_size or max_detections or proposals):
        raise InputError("A backbone takes any size, and has no detections. Leave those flags out.")
    if data is not None and not int8:
        raise InputError(
            "--data calibrates --int8. To score a file, use `swin-det test FILE.onnx`."
        )
    load = partial(
        load_model, image_size=image_size, max_detections=max_detections, proposals=proposals
    )
    saved = _from_config(source, part, load) if is_config(source) else load(source, config)
    model: Any = saved.model
    if part != "backbone":
        require_exportable(model)
    if not isinstance(model.backbone, SwinTrunk):
        raise InputError(f"Only a SwinBackbone exports, not a {type(model.backbone).__name__}.")
    require_stock_structure(model.backbone)
    if data is not None and not saved.classes:
        raise InputError("--data needs a checkpoint, whose test pipeline says how to read images.")
    labels = None if data is None else on_data.read_data(data, saved)

    name = f"{part} detector" if part == "end-to-end" else part
    with new_file(target) as staged:
        graph, verdict = _checked_graph(saved, part)
        lines = [f"Wrote the {name} to {target}. {verdict}."]
        if int8:
            graph, more = _in_eight_bits(graph, saved, part, labels)
            lines = [
                f"Wrote the {name} to {target}, in int8.",
                f"Its fp32 form was checked. {verdict}.",
                *more,
            ]
        with writing_to(target):
            staged.write_bytes(graph.SerializeToString())
    return "\n".join(lines + _notes_on_inputs(saved, part))


def _checked_graph(saved: SavedModel, part: str) -> tuple[onnx.ModelProto, str]:
    model: Any = saved.model
    sizes = list(checks.CHECKED_SIZES)
    if part == "backbone":
        graph, check = tracing.backbone_to_onnx(model.backbone), checks.check_backbone
    elif part == "detector":
        graph, check = tracing.detector_to_onnx(saved), checks.check_detector
    else:
        graph, check = tracing.end_to_end_to_onnx(saved), checks.check_end_to_end
        sizes = checks.sizes_around(plain_resize(saved).scale)
    _finish(graph, _metadata(saved, part))
    where = " and ".join(f"{height}x{width}" for height, width in sizes)
    return graph, f"In onnxruntime at {where}, {check(saved, graph, sizes)}"


def _in_eight_bits(
    graph: onnx.ModelProto, saved: SavedModel, part: str, labels: on_data.Data | None
) -> tuple[onnx.ModelProto, list[str]]:
    samples = labels and on_data.calibration_inputs(saved, part, labels.training)
    quantized = quantize(graph, samples)
    _finish(quantized, _metadata(saved, part) | dict(int8="static" if labels else "dynamic"))
    checks.check_that_it_runs(saved, quantized, part)
    sizes = (f"{each.ByteSize() / 1e6:.1f} MB" for each in (quantized, graph))
    lines = ["It takes {}, and the fp32 form {}.".format(*sizes)]
    if labels is None:
        lines.append(
            "The AP lost was not measured. With --data DIR it is, and convolutions are calibrated "
            "and quantized too, which OpenVINO needs for any gain."
        )
        return quantized, lines
    count = min(len(labels.training.images), on_data.CALIBRATION_IMAGES)
    lines.append(f"It was calibrated on {count} training images.")
    if part != "end-to-end":
        return quantized, [*lines, "The AP lost was not measured: that needs --part end-to-end."]
    files = [
        OnnxPredictor(OnnxFile(each.SerializeToString(), "the export"))
        for each in (graph, quantized)
    ]
    return quantized, lines + on_data.describe_loss(files[0], files[1], labels.validation)


def _finish(graph: onnx.ModelProto, metadata: dict[str, Any]) -> None:
    stated = {key: json.dumps(value) for key, value in metadata.items() if value is not None}
    onnx.helper.set_model_props(graph, stated)
    if foreign := {node.op_type for node in graph.graph.node if node.domain not in ("", "ai.onnx")}:
        raise RunError(f"The export has operators outside the standard: {', '.join(foreign)}.")
    onnx.checker.check_model(graph)


def _metadata(saved: SavedModel, part: str) -> dict[str, Any]:
    model: Any = saved.model
    facts: dict[str, Any] = dict(value_range=saved.reader.value_range, tile=saved.record.tile)
    facts["parameters"] = count_parameters(model.backbone if part == "backbone" else model)
    if part == "backbone":
        return facts
    facts |= dict(classes=saved.classes, score_threshold=saved.threshold)
    facts["proposals"] = proposal_count(saved.settings)
    if step := next((each for each in saved.resizing if getattr(each, "scale", None)), None):
        facts |= dict(image_size=step.scale, keep_ratio=step.keep_ratio)
    if part == "detector":
        return facts
    settings = next(iter(final_settings(saved.settings.test_cfg)))
    return facts | dict(
        category_ids=saved.category_ids,
        nms_iou=settings["nms"]["iou_threshold"],
        min_score=settings.get("score_thr", 0) * (-1 if has_score_factors(model) else 1),
        mask_threshold=settings["mask_thr_binary"] if has_masks(model) else None,
        max_detections=max_detections_of(saved.settings),
        raw_channels=saved.reader.channels if saved.reader.is_raw else None,
        seen=saved.record.seen and saved.record.seen.to_text(),
        hold_out=saved.record.hold_out,
        trained_on=saved.record.trained_on,
    )


def _notes_on_inputs(saved: SavedModel, part: str) -> list[str]:
    lines, value_range = [], saved.reader.value_range
    if part != "backbone" and (tile := saved.record.tile):
        lines.append(
            f"The model was trained on tiles of {tile} pixels; give the file one at a time."
        )
    if part == "end-to-end" and value_range:
        lines.append("The file takes bytes: scale {:g} to 0 and {:g} to 255.".format(*value_range))
    if part == "detector":
        lines.append(
            f"Prepare each image as the test pipeline does, which has {resizing_of(saved)}."
        )
    return lines


def _from_config(source: str | Path, part: str, load: Callable[..., SavedModel]) -> SavedModel:
    cfg = load_config(source)
    if cfg.get("load_from"):
        return load(cfg.load_from, source)
    model = build_for_inference(cfg, source)
    if part != "backbone":
        require_exportable(model)
        raise InputError("A config's heads are untrained. Export a checkpoint, or --part backbone.")
    if not cfg.model.backbone.get("init_cfg"):
        logger.warning(f"{source} names no pretrained weights; random ones are used.")
    model.backbone.init_weights()
    return SavedModel(model, cfg.model)
