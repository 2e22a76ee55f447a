"""Describe a detector, from its config, its checkpoint or its exported file."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mmengine.config import Config

from swin_det.choices import Request, RunRecord
from swin_det.config.image_size import test_scale
from swin_det.config.loading import is_checkpoint, load_config
from swin_det.diagnostics.photo_plots import photo_figures
from swin_det.diagnostics.plots import architecture_figures
from swin_det.diagnostics.speed import Speed, measure_file_speed, measure_speed
from swin_det.errors import InputError
from swin_det.files import replacing
from swin_det.inference.onnx_file import OnnxFile
from swin_det.inference.onnx_predictor import is_onnx, load_onnx, refuse_runtime
from swin_det.inference.torch_predictor.saved_model import model_of
from swin_det.planning.cost import Summary, countable_model, summarize
from swin_det.planning.trained import plan_predicting, read_detector, trained_config
from swin_det.plugin.loading import load_weights
from swin_det.weights.checkpoint import Checkpoint
from swin_det.weights.layouts import under_prefix


@dataclass(frozen=True)
class FileSummary:
    """Of an exported file. What its metadata does not state is None."""

    megabytes: float
    nodes: int
    inputs: list[str]
    outputs: list[str]
    parameters: int | None
    int8: str | None  # "static" or "dynamic"
    image_size: list[int] | None
    proposals: int | None
    classes: list[str] | None


class Description(NamedTuple):
    summary: Summary | FileSummary
    speed: Speed | None


def info(
    source: str | Path,
    image_size: tuple[int, int] | None = None,
    plots: Path | None = None,
    speed: bool = False,
    device: str | None = None,
    config: str | Path | None = None,
    runtime: str | None = None,
    image: Path | None = None,
    at: tuple[float, float] | None = None,
) -> Description:
    """The arguments are the command's flags. Only `plots` reads a config's pretrained weights."""
    if (image and not plots) or (at and not image):
        raise InputError("--at needs --image FILE, and --image needs --plots DIR.")
    if is_onnx(source):
        if image_size or plots or config:
            raise InputError("--image-size, --plots and --config do not go with an ONNX file.")
        timed = measure_file_speed(load_onnx(source, device, runtime)) if speed else None
        return Description(_summarize_file(source), timed)
    refuse_runtime(runtime, source)
    cfg, checkpoint = _read(source, config)
    trained_size = test_scale(cfg) if checkpoint and checkpoint.record.image_size else None
    summary = summarize(cfg, image_size or trained_size)
    if plots is not None:
        _draw(cfg, checkpoint, image_size, plots.expanduser(), image, at)
    return Description(
        summary, measure_speed(cfg, checkpoint, image_size, device) if speed else None
    )


def _summarize_file(source: str | Path) -> FileSummary:
    file = OnnxFile.read(source)
    facts = map(file.facts.get, ("parameters", "int8", "image_size", "proposals", "classes"))
    megabytes = round(len(file.contents) / 1e6, 1)
    return FileSummary(megabytes, file.node_count, file.inputs, file.outputs, *facts)


def _read(source: str | Path, config: str | Path | None) -> tuple[Config, Checkpoint | None]:
    if is_checkpoint(source):
        checkpoint = read_detector(source)
        return trained_config(checkpoint, config), checkpoint
    if config is not None:
        raise InputError(f"--config goes with a checkpoint, and {source} is none.")
    return load_config(source), None


def _draw(
    cfg: Config,
    checkpoint: Checkpoint | None,
    image_size: tuple[int, int] | None,
    folder: Path,
    image: Path | None,
    at: tuple[float, float] | None,
) -> None:
    backbone = countable_model(cfg).backbone
    if checkpoint is None:
        backbone.init_weights()
    else:
        backbone.convert_in_place(weights := under_prefix(checkpoint.weights, "backbone."), "")
        load_weights(backbone, weights)
    figures = architecture_figures(backbone)
    if image is not None:
        plan = plan_predicting(
            cfg, Request(image_size=image_size), checkpoint.record if checkpoint else RunRecord()
        )
        figures |= photo_figures(
            backbone, model_of(cfg, plan, None, cfg.filename), image.expanduser(), at
        )
    for name, figure in figures.items():
        with replacing(folder / f"{name}.png", is_durable=False) as file:
            figure.savefig(file, format="png", dpi=100)
