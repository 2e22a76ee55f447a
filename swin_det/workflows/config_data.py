"""Point a config at a data folder, and check the data that it names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from mmengine.config import Config

from swin_det.data.annotations import Annotations, read_annotations
from swin_det.data.checks import check_split
from swin_det.data.layouts import Split
from swin_det.errors import InputError
from swin_det.plugin.classes import nested_dicts, set_class_count

Phase = Literal["train", "val", "test"]

_DATASET, _METRIC = "NamedCocoDataset", "NamedCocoMetric"


def datasets_of(cfg: Config, phase: Phase) -> list[dict[str, Any]]:
    """The data sets that read files, inside any wrappers."""
    return [node for node in nested_dicts(cfg.get(f"{phase}_dataloader")) if "ann_file" in node]


def set_split(cfg: Config, phase: Phase, split: Split) -> None:
    if cfg.get(f"{phase}_dataloader") is None:
        return
    datasets = datasets_of(cfg, phase)
    if len(datasets) != 1:
        raise InputError(
            f"--data replaces one data set, but the config's {phase}_dataloader has "
            f"{len(datasets)}. Set the paths in the config."
        )
    datasets[0].update(type=_DATASET, data_root=None, ann_file=str(split.annotations))
    datasets[0]["data_prefix"] = dict(img=str(split.photos))
    for metric in nested_dicts(cfg.get(f"{phase}_evaluator")):
        if metric.get("type") in ("CocoMetric", _METRIC):
            metric.update(type=_METRIC, ann_file=str(split.annotations))


def set_classes(cfg: Config, classes: Sequence[str]) -> None:
    set_class_count(cfg.model, len(classes))
    for phase in ("train", "val", "test"):
        for dataset in datasets_of(cfg, phase):
            dataset["metainfo"] = dict(classes=tuple(classes))


def check_data(cfg: Config, phase: Phase) -> list[Annotations]:
    """Check the phase's COCO-format data sets, and return their annotations."""
    pipeline = nested_dicts(cfg.get(f"{phase}_dataloader"))
    needs_masks = any(step.get("with_mask") for step in pipeline)
    checked = []
    for dataset in datasets_of(cfg, phase):
        if dataset.get("type") not in (_DATASET, "CocoDataset") or dataset.get("backend_args"):
            continue
        root = Path(dataset.get("data_root") or "")
        file, photos = root / dataset["ann_file"], root / dataset["data_prefix"]["img"]
        if not (file.is_file() and photos.is_dir()):
            raise InputError(
                f"No {phase} data: the config expects the annotations {file} and the photos in "
                f"{photos}/. Put them there, give another folder with --data DIR, or try "
                "`swin-det demo` (`make demo`), which needs no data."
            )
        annotations = read_annotations(file)
        check_split(annotations, photos, needs_masks)
        checked.append(annotations)
    return checked
