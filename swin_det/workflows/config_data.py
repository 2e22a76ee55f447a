"""Point a config at the user's data, and check the data that it names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from mmengine.config import Config

from swin_det.data.annotations import Annotations, inspect_annotations
from swin_det.data.holdout import SPLIT_SEED, part_of
from swin_det.data.layouts import DataSource, Split
from swin_det.data.problems import Problem, refuse_errors
from swin_det.errors import InputError
from swin_det.plugin.classes import nested_dicts, set_class_count

Phase = Literal["train", "val", "test"]

_PHASES: tuple[Phase, ...] = ("train", "val", "test")
_DATASET, _METRIC = "NamedCocoDataset", "NamedCocoMetric"


def datasets_of(cfg: Config, phase: Phase) -> list[dict[str, Any]]:
    """The data sets that read files, inside any wrappers."""
    return [node for node in nested_dicts(cfg.get(f"{phase}_dataloader")) if "ann_file" in node]


def metrics_of(cfg: Config, phase: Phase) -> list[dict[str, Any]]:
    nodes = nested_dicts(cfg.get(f"{phase}_evaluator"))
    return [node for node in nodes if node.get("type") in ("CocoMetric", _METRIC)]


def set_split(cfg: Config, phase: Phase, split: Split) -> None:
    if cfg.get(f"{phase}_dataloader") is None:
        return
    datasets = datasets_of(cfg, phase)
    if len(datasets) != 1:
        raise InputError(
            f"--data replaces one data set, but the config's {phase}_dataloader has "
            f"{len(datasets)}. Set the paths in the config."
        )
    datasets[0].update(
        type=_DATASET, data_root=None, ann_file=str(split.annotations), part=split.part
    )
    datasets[0]["data_prefix"] = dict(img=str(split.photos))
    for metric in metrics_of(cfg, phase):
        metric.update(type=_METRIC, ann_file=str(split.annotations))


def set_classes(cfg: Config, classes: Sequence[str]) -> None:
    set_class_count(cfg.model, len(classes))
    for phase in _PHASES:
        for dataset in datasets_of(cfg, phase):
            dataset["metainfo"] = dict(classes=tuple(classes))


def set_scorer(cfg: Config, scorer: str | None) -> None:
    for metric in (*metrics_of(cfg, "val"), *metrics_of(cfg, "test")):
        if scorer and metric["type"] == _METRIC:
            metric["scorer"] = scorer


def splits_of(cfg: Config, phase: Phase) -> list[Split]:
    """The phase's local COCO-format data, which from here on our reader reads."""
    splits = []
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
        dataset["type"] = _DATASET
        for metric in metrics_of(cfg, phase):
            if Path(metric.get("ann_file") or "").absolute() == file.absolute():
                metric.update(type=_METRIC, ann_file=str(file), photos=str(photos))
        splits.append(Split(file, photos, dataset.get("part")))
    return splits


def check_splits(splits: Sequence[Split]) -> list[Problem]:
    """Raise for the errors of all the files at once, or return their warnings."""
    files = dict.fromkeys(split[:2] for split in splits)
    problems = [problem for file in files for problem in inspect_annotations(*file).problems]
    refuse_errors(problems)
    return problems


def labels_of(split: Split) -> Annotations:
    return part_of(inspect_annotations(split.annotations, split.photos), split.part)


def describe_split(role: str, split: Split) -> str:
    labels = labels_of(split)
    held_out = f", held out by a split with seed {SPLIT_SEED}" if split.part == "val" else ""
    counts = f"{len(labels.images)} photos and {len(labels.instances)} objects"
    return f"{role}: {counts} of {split.annotations}{held_out}."


def wants_masks(cfg: Config) -> bool:
    return any(step.get("with_mask") for step in nested_dicts(cfg.get("train_dataloader")))


def fit_to_mask_forms(cfg: Config, labels: Sequence[Annotations]) -> None:
    forms = {type(i["segmentation"]) for each in labels for i in each.instances if not i["iscrowd"]}
    for node in nested_dicts([cfg.get("train_dataloader"), cfg.model]):
        if dict in forms and node.get("poly2mask") is False:
            node["poly2mask"] = True  # or mmdet would pass over every RLE mask
        if type(None) in forms and node.get("type") == "FCNMaskHead":
            node["type"] = "FewClassMaskHead"  # which leaves absent masks out of its loss


def drop_masks(cfg: Config) -> None:
    """Make a detector of boxes alone. `test` and `predict` learn of it through the checkpoint."""
    roi_head = cfg.model.get("roi_head") or {}
    if any(key in cfg.model for key in ("mask_head", "panoptic_head")) or "Mask" in roi_head.get(
        "type", ""
    ):
        raise InputError(
            f"The data has boxes alone, and {cfg.filename} cannot train without masks. Label "
            "masks, or use a config such as mask_rcnn_swin_t_finetune or faster_rcnn_swin_t."
        )
    for key in ("mask_head", "mask_roi_extractor"):
        roi_head.pop(key, None)
    for phase in _PHASES:
        for step in nested_dicts(cfg.get(f"{phase}_dataloader")):
            if step.get("with_mask"):
                step["with_mask"] = False
        for metric in metrics_of(cfg, phase):
            metric["metric"] = "bbox"
    cfg.boxes_only = True


def keep_out_of(source: DataSource, work_dir: Path) -> None:
    """For the default work folder, which lies under the current one."""
    for folder in filter(None, (source.data, source.images, source.val_images)):
        if work_dir.resolve().is_relative_to(Path(folder).expanduser().resolve()):
            raise InputError(
                f"The work folder {work_dir.absolute()} would be inside the data folder, which "
                "swin-det does not write to. Run from another folder, or give --work-dir DIR."
            )
