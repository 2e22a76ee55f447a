"""Point a config at the user's data, and find the data that a config names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_det.config_dicts import datasets_of, nested_dicts, type_name
from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.splits import Location, Phase, Split, sets_as_config, sets_in_config
from swin_det.errors import InputError
from swin_det.plugin.dataset import with_our_loader

PHASES: tuple[Phase, ...] = ("train", "val", "test")
_DATASET, _METRIC = "NamedCocoDataset", "NamedCocoMetric"


def metrics_of(cfg: Config, phase: Phase) -> list[dict[str, Any]]:
    nodes = nested_dicts(cfg.get(f"{phase}_evaluator"))
    return [node for node in nodes if type_name(node) in ("CocoMetric", _METRIC)]


def set_data(cfg: Config, phase: Phase, location: Location) -> None:
    if cfg.get(f"{phase}_dataloader") is None:
        return
    datasets, file = datasets_of(cfg, phase), str(location.file)
    if len(datasets) != 1:
        raise InputError(
            f"--data replaces one data set, but the config's {phase}_dataloader has "
            f"{len(datasets)}. Set the paths in the config."
        )
    if datasets[0].get("proposal_file"):
        raise InputError(
            "--data has no proposals for the config's proposal_file. Set the paths in the config."
        )
    datasets[0].update(type=_DATASET, data_root=None, ann_file=file, part=location.part)
    datasets[0]["covers_classes"] = location.covers_classes
    datasets[0]["data_prefix"] = dict(img=str(location.image_folder))
    for metric in metrics_of(cfg, phase):
        metric.update(type=_METRIC, ann_file=file)
    for node in (datasets[0], *metrics_of(cfg, phase)):
        node.pop("sets", None)
        if location.sets:
            node["sets"] = sets_as_config(location.sets)


def set_split_file(cfg: Config, file: Path | None) -> None:
    """Name the list of each side's images, for mmdet's own tools to read the run's data by."""
    for phase in PHASES:
        for node in (*datasets_of(cfg, phase), *metrics_of(cfg, phase)):
            node.pop("split_file", None)
            if file and (type_name(node) == _DATASET or node.get("sets")):
                node["split_file"] = str(file.absolute())


def set_scoring(cfg: Config, **options: Any) -> None:
    """Give our metrics those options that are not None."""
    for metric in (*metrics_of(cfg, "val"), *metrics_of(cfg, "test")):
        if type_name(metric) == _METRIC:
            metric.update({key: value for key, value in options.items() if value is not None})


def locations_of(cfg: Config, phase: Phase) -> list[Location]:
    """Return where the phase's local COCO-format data sets lie."""
    return list(filter(None, map(_location_of, datasets_of(cfg, phase))))


def use_our_readers(cfg: Config, phase: Phase) -> None:
    """Let our data set and our metric stand in for mmdet's, on local COCO-format data."""
    for dataset in filter(_location_of, datasets_of(cfg, phase)):
        dataset["type"] = _DATASET
    locations = locations_of(cfg, phase)
    for (file, image_folder, *_), metric in product(locations, metrics_of(cfg, phase)):
        if Path(metric.get("ann_file") or "").absolute() == file.absolute():
            metric.update(type=_METRIC, ann_file=str(file), photos=str(image_folder))
    if phase != "train" and len(locations) > 1:
        _score_apart(cfg, phase, locations)
    if phase == "train" and locations:
        for hook in nested_dicts(cfg.get("custom_hooks")):
            if "switch_pipeline" in hook:
                hook["switch_pipeline"] = with_our_loader(hook["switch_pipeline"])


def _score_apart(cfg: Config, phase: Phase, locations: list[Location]) -> None:
    """Give each set a metric, under a prefix of its own."""
    key, metrics = f"{phase}_evaluator", metrics_of(cfg, phase)
    evaluator = cfg[key] if isinstance(cfg[key], list | tuple) else [cfg[key]]
    if not metrics or any("metrics" in each for each in evaluator):  # mmdet's own way to do so
        return
    evaluator = [each for each in evaluator if each not in metrics or each.get("ann_file")]
    for file, image_folder, *_ in locations:
        if not any(each.get("ann_file") == str(file) for each in evaluator):
            files = dict(ann_file=str(file), photos=str(image_folder))
            evaluator.append(metrics[0] | files | dict(type=_METRIC, prefix=None))
    taken = set()
    for number, metric in enumerate((each for each in evaluator if type_name(each) == _METRIC), 1):
        if (prefix := metric.get("prefix") or "coco") in taken:
            metric["prefix"] = f"{prefix}_{number}"
        taken.add(prefix)
        metric["shares_loader"] = True
    cfg[key] = evaluator


@contextmanager
def with_preloaded_annotations(splits: Sequence[Split], *parts: Any) -> Iterator[None]:
    """Give the data sets and metrics in these parts of a config their annotations, for as long as
    it takes to build them. A saved config holds only the paths."""
    nodes = list(nested_dicts(parts))
    for node, split in product(nodes, splits):
        if type_name(node) == _METRIC and node["ann_file"] == str(split.location.file):
            node["annotations"] = split.whole_file
        elif "ann_file" in node and _location_of(node) == split.location:
            node["annotations"] = split.annotations
    yield
    for node in nodes:
        if isinstance(node.get("annotations"), Annotations):
            del node["annotations"]


def _location_of(dataset: dict[str, Any]) -> Location | None:
    """Return None unless it is a local COCO-format data set."""
    if type_name(dataset) not in (_DATASET, "CocoDataset") or dataset.get("backend_args"):
        return None
    root, images = Path(dataset.get("data_root") or ""), dataset.get("data_prefix") or {}
    division = dataset.get("part"), bool(dataset.get("covers_classes"))
    sets = sets_in_config(dataset.get("sets"))
    return Location(root / dataset["ann_file"], root / images.get("img", ""), *division, sets)
