"""How a run's images reach its model: their colours, the range of deep ones, and tiles."""

from mmengine.config import Config

from swin_det.config.data import PHASES, datasets_of
from swin_det.config.trained import loading_step
from swin_det.config.vetting import type_name
from swin_det.data.depth import ValueRange
from swin_det.data.splits import RunData
from swin_det.data.values import as_numbers
from swin_det.errors import InputError


def takes_raw_files(cfg: Config) -> bool:
    """Whether the pipeline loads a file's own channels and values."""
    datasets = (each for phase in PHASES for each in datasets_of(cfg, phase) if "pipeline" in each)
    return any(loading_step(each).get("color_type") == "unchanged" for each in datasets)


def drop_unfit_jitter(cfg: Config) -> bool:
    """Remove mmdet's HSV jitter, if any, where it would not get 8-bit colour. It raises on one
    channel, does nothing to four, and takes the colour out of floats."""
    is_dropped = False
    for dataset in (each for each in datasets_of(cfg, "train") if "pipeline" in each):
        loading, steps = loading_step(dataset), dataset["pipeline"]
        if loading.get("to_float32") or loading.get("color_type") in ("grayscale", "unchanged"):
            dataset["pipeline"] = [s for s in steps if type_name(s) != "YOLOXHSVRandomAug"]
            is_dropped |= len(dataset["pipeline"]) < len(steps)
    return is_dropped


def set_value_range(cfg: Config, data: RunData, value_range: ValueRange) -> None:
    ends = as_numbers(list(value_range) if isinstance(value_range, tuple) else value_range, 1e38)
    if not ends or len(ends) != 2 or ends[0] >= ends[1]:
        raise InputError(f"value_range={value_range!r}: must be a lowest and a highest value.")
    cfg.value_range = value_range = (ends[0], ends[1])  # see RunChoices
    for phase, splits in data.items():
        for dataset in datasets_of(cfg, phase):
            if dataset["type"] == "NamedCocoDataset":
                dataset["value_range"] = value_range
        for image in (image for split in splits for image in split.annotations.images):
            image["value_range"] = value_range  # so that pictures show what the model saw


def set_tile(cfg: Config, data: RunData, side: int) -> None:
    cfg.tile = side  # see RunChoices
    for dataset in (each for phase in data for each in datasets_of(cfg, phase)):
        first = (dataset.get("pipeline") or [{}])[0]
        is_ours = dataset["type"] == "NamedCocoDataset" and type_name(first) == "LoadImageFromFile"
        if (
            not is_ours
            or takes_raw_files(cfg)
            or first.get("backend_args")
            or first.get("ignore_empty")
        ):
            raise InputError(
                "--tile needs local data in a format that --data reads, and a pipeline that starts "
                "with LoadImageFromFile, in colour or grey."
            )
        dataset["tile"] = side
