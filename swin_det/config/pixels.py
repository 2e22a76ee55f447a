"""How a run's images reach its model: their colours, their range of values, and tiles."""

from typing import Any

from mmengine.config import Config

from swin_det.config.data import PHASES
from swin_det.config_dicts import datasets_of, type_name
from swin_det.data.media.bit_depth import ValueRange
from swin_det.data.values import as_numbers
from swin_det.errors import InputError

_COLOUR_JITTER = "YOLOXHSVRandomAug"


def loading_step(dataset: dict[str, Any]) -> dict[str, Any]:
    """Return the pipeline's first step, with those options that decide the pixels."""
    steps = (s for s in dataset["pipeline"] if type_name(s) in ("LoadImageFromFile", "LoadPhoto"))
    step: Any = next(steps, {})
    options = {key: step[key] for key in step.keys() & {"to_float32", "color_type"}}
    return dict(options, type="LoadImageFromFile")


def resizing_steps(dataset: dict[str, Any]) -> list[Any]:
    """Return the pipeline's steps between loading and packing."""
    return [s for s in dataset["pipeline"] if not type_name(s).startswith(("Load", "Pack"))]


def takes_raw_files(cfg: Config) -> bool:
    """Return whether the pipeline loads a file's own channels and values."""
    datasets = (each for phase in PHASES for each in datasets_of(cfg, phase) if "pipeline" in each)
    return any(loading_step(each).get("color_type") == "unchanged" for each in datasets)


def has_unfit_colour_jitter(cfg: Config) -> bool:
    """Return whether mmdet's HSV jitter would get other than 8-bit colour. It raises on one
    channel, does nothing to four, and takes the colour out of floats."""
    steps = (step for dataset in _not_in_8_bit_colour(cfg) for step in dataset["pipeline"])
    return _COLOUR_JITTER in map(type_name, steps)


def drop_colour_jitter(cfg: Config) -> None:
    for dataset in _not_in_8_bit_colour(cfg):
        dataset["pipeline"] = [s for s in dataset["pipeline"] if type_name(s) != _COLOUR_JITTER]


def _not_in_8_bit_colour(cfg: Config) -> list[dict[str, Any]]:
    loading = [(d, loading_step(d)) for d in datasets_of(cfg, "train") if "pipeline" in d]
    return [
        dataset
        for dataset, step in loading
        if step.get("to_float32") or step.get("color_type") in ("grayscale", "unchanged")
    ]


def value_range_in(cfg: Config, phase: str) -> ValueRange | None:
    """Return the range that the config states, at its top or for the phase's data set."""
    ranges = (node.get("value_range") for node in (cfg, *datasets_of(cfg, phase)))
    stated = next((each for each in ranges if each is not None), None)
    if stated is None:
        return None
    ends = as_numbers(list(stated) if isinstance(stated, tuple) else stated, 1e38)
    if not ends or len(ends) != 2 or ends[0] >= ends[1]:
        raise InputError(f"value_range={stated!r}: must be a lowest and a highest value.")
    return ends[0], ends[1]


def set_value_range(cfg: Config, phase: str, value_range: ValueRange) -> None:
    for dataset in datasets_of(cfg, phase):
        if type_name(dataset) == "NamedCocoDataset":
            dataset["value_range"] = value_range


def set_tile(cfg: Config, phase: str, side: int) -> None:
    for dataset in _with_our_reader(cfg, phase, "--tile"):
        dataset["tile"] = side


def give_whole_images(cfg: Config, phase: str) -> None:
    """Have the data sets leave all resizing to the predictor."""
    for dataset in _with_our_reader(cfg, phase, "--tta"):
        dataset["whole_images"] = True


def _with_our_reader(cfg: Config, phase: str, flag: str) -> list[dict[str, Any]]:
    """Return the phase's data sets, and refuse `flag` if one reads its images in another way."""
    for dataset in datasets_of(cfg, phase):
        first = (dataset.get("pipeline") or [{}])[0]
        is_ours = (
            type_name(dataset) == "NamedCocoDataset" and type_name(first) == "LoadImageFromFile"
        )
        has_other_reader = first.get("backend_args") or first.get("ignore_empty")
        if not is_ours or has_other_reader or takes_raw_files(cfg):
            raise InputError(
                f"{flag} needs local data in a format that --data reads, and a pipeline that "
                "starts with LoadImageFromFile, in colour or grey."
            )
    return datasets_of(cfg, phase)
