"""Work out the choices of the commands that use a trained detector: `test`, `predict`, `export`.

`trained_config` first brings any config to where training left it. From there on, a checkpoint
with a config and one without take the same road.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

from mmengine.config import Config

from swin_det.choices import Plan, Request, RunRecord, View
from swin_det.config import limits, masks, parts, pixels, runtime
from swin_det.config.apply import apply
from swin_det.config.classes import COCO_NAMES, describe_prompt, takes_prompts
from swin_det.config.data import metrics_of
from swin_det.config.image_size import test_scale
from swin_det.config.loading import is_config, load_config
from swin_det.config.runtime import Machine
from swin_det.config_dicts import nested_dicts, type_name
from swin_det.data.labels.splits import RunData
from swin_det.errors import InputError
from swin_det.evaluation.coco import scoring_limit
from swin_det.evaluation.selection import require_fitting_range
from swin_det.log import Notes
from swin_det.planning.earlier_lite import needs_plain_box_heads, use_plain_box_heads
from swin_det.planning.hub import read_from_transformers
from swin_det.planning.saved import testing_config
from swin_det.planning.starting import choose_start, is_of_same_family
from swin_det.planning.views import Variety, variety_in_training, views_of
from swin_det.plugin.metric import is_standard_coco
from swin_det.prompts import names_in
from swin_det.weights.checkpoint import Checkpoint, read_checkpoint

from mmdet.datasets import CocoPanopticDataset


def read_detector(source: str | Path, with_stuff: bool = False) -> Checkpoint:
    """Read a whole detector. A published panoptic one lists its stuff classes only `with_stuff`."""
    if is_config(source):
        raise InputError(
            f"{source} is a config, and a checkpoint is wanted here: a .pth file, or a name from "
            "`swin-det models`."
        )
    if str(source).lower().endswith(".onnx"):
        raise InputError(
            f"{source} is an ONNX file, and a checkpoint is wanted here. `predict`, `test` "
            "and `info` take an exported file."
        )
    if checkpoint := read_from_transformers(str(source), with_stuff):
        return checkpoint
    checkpoint = read_checkpoint(source)
    if checkpoint.published:  # some files list no classes
        classes = COCO_NAMES
        if with_stuff and checkpoint.published.name.endswith("panoptic"):
            classes = CocoPanopticDataset.METAINFO["classes"]
        checkpoint.meta["dataset_meta"] = dict(classes=classes)
    return checkpoint


def trained_config(checkpoint: Checkpoint, config: str | Path | None) -> Config:
    """Return the checkpoint's own config, or the given one with the training run's choices."""
    if config is None:
        return testing_config(checkpoint)
    cfg, record = load_config(config), checkpoint.record
    if not any(".semantic_head." in name for name in checkpoint.weights):
        record = replace(record, things_only=record.things_only or masks.has_semantic_head(cfg))
    record = replace(record, epochs=None, warm_up_steps=None)  # this config may have no schedule
    plan = Plan(record=record, classes=checkpoint.classes, edits=(partial(_fit_model, checkpoint),))
    # Loading will report any misfit that is left.
    if record.started_from is not None or is_of_same_family(cfg, checkpoint):
        plan = replace(plan, start=choose_start(cfg, plan, checkpoint)[0])
    return apply(cfg, plan)


def _fit_model(checkpoint: Checkpoint, cfg: Config) -> None:
    """Give the config's model the parts that the checkpoint has weights for."""
    if not any(".w_msa." in name for name in checkpoint.weights):
        parts.use_our_backbone(cfg.model)
    if needs_plain_box_heads(cfg.model, checkpoint):
        use_plain_box_heads(cfg.model)
    if checkpoint.is_pruned:
        parts.set_pruning(cfg.model, True)


def plan_predicting(cfg: Config, request: Request, saved: RunRecord) -> Plan:
    """Return the request with how training read its images. `cfg` is from `trained_config`."""
    value_range = pixels.value_range_in(
        apply(cfg, Plan(Request(overrides=request.overrides))), "test"
    )
    if saved.value_range and not request.overrides.sets("value_range"):
        value_range = saved.value_range
    return Plan.of(request).recording(
        tile=saved.tile, value_range=value_range, no_flip=saved.no_flip
    )


def plan_testing(
    cfg: Config,
    request: Request,
    data: RunData,
    checkpoint: Checkpoint,
    machine: Machine = Machine(),  # noqa: B008 (it cannot be changed)
    show_dir: Path | None = None,
) -> tuple[Plan, Notes]:
    """Return the plan of `test`, and what to tell the user. The arguments are as in training."""
    saved, splits, notes = checkpoint.record, data.splits["test"], Notes()
    labels = [split.annotations for split in splits]
    plan = replace(
        plan_predicting(cfg, request, saved),
        phases=("test",),
        data=data.locations,
        load_from=checkpoint.source,
        workers=machine.workers,
        execution=runtime.execution_on(machine.device, request.execution),
        scored_detections=scoring_limit(labels, request.max_detections, saved.tile),
    )
    if request.prompt:
        plan = replace(plan, classes=names_in(request.prompt))
    elif data.given and not checkpoint.classes:
        plan = replace(plan, classes=data.given["test"].annotations.classes)
    elif takes_prompts(cfg.model) and labels and not checkpoint.classes:
        plan = replace(plan, classes=labels[0].classes)
    draft = apply(cfg, plan)
    if show_dir and not (splits and any(map(is_standard_coco, metrics_of(draft, "test")))):
        plan = plan.editing(partial(runtime.draw_with_mmdet, folder=show_dir))

    notes.info(f"Checkpoint: {checkpoint.source}")
    notes.info(describe_prompt(draft.model))
    if saved.boxes_only:
        notes.warn("The checkpoint was trained without masks, so boxes alone are scored.")
    if size := test_scale(draft):
        notes.info(f"Scoring at image size {max(size)}x{min(size)}.")
    if saved.tile:
        notes.info(f"Scoring in tiles of {saved.tile} pixels, as in training.")
    if request.tta:
        plan = replace(
            plan, views=_views_for_testing(draft, variety_in_training(cfg, checkpoint), notes)
        )
    notes += data.notes
    notes.warn(limits.describe_limit(draft.model, limits.most_objects_in(splits, saved.tile)))
    if not (pixels.takes_raw_files(draft) or request.overrides.sets("value_range")):
        require_fitting_range(labels, plan.record.value_range)
    notes.warn(*runtime.options_without_effect(draft))
    return plan, notes


def _views_for_testing(draft: Config, variety: Variety, notes: Notes) -> tuple[View, ...]:
    views = views_of(draft, variety)
    metrics = [type_name(node) for node in nested_dicts(draft.test_evaluator) if "type" in node]
    if others := [name for name in metrics if name != "NamedCocoMetric"]:
        raise InputError(f"--tta gives boxes and masks for COCO's metric, not for {others[0]}.")
    count = sum(len(view.flips) for view in views)
    whose = " of the config's tta_pipeline" if draft.get("tta_pipeline") else ""
    unmirrored = "" if variety.is_mirrored else " None is mirrored, as no training image was."
    notes.info(f"Test-time augmentation merges {count} views{whose}.{unmirrored}")
    return views
