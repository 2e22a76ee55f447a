"""Work out the choices of the commands that use a trained detector: `test`, `predict`, `export`.

`trained_config` first brings any config to where training left it. From there on, a checkpoint
with a config and one without take the same road.
"""

from dataclasses import replace
from pathlib import Path

from mmengine.config import Config

from swin_det.config import limits, masks, pixels
from swin_det.config.apply import apply
from swin_det.config.classes import COCO_NAMES
from swin_det.config.data import metrics_of
from swin_det.config.earlier_lite import needs_plain_box_heads
from swin_det.config.image_size import test_scale
from swin_det.config.loading import is_config, load_config
from swin_det.config.runtime import Machine, execution_on, options_without_effect
from swin_det.config.saved import testing_config, vetted_config
from swin_det.config.start import describe_misfit
from swin_det.config.views import views_of
from swin_det.config_dicts import nested_dicts, type_name
from swin_det.data.labels.splits import RunData
from swin_det.errors import InputError, Notes
from swin_det.plugin.metric import is_standard_coco
from swin_det.run_spec import RunSpec, Start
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
    cfg, saved = load_config(config), checkpoint.spec
    has_semantic_weights = any(".semantic_head." in name for name in checkpoint.weights)
    spec = RunSpec(
        classes=checkpoint.classes,
        image_size=saved.image_size,
        boxes_only=saved.boxes_only,
        things_only=saved.things_only
        or (masks.has_semantic_head(cfg) and not has_semantic_weights),
        max_detections=saved.max_detections,
        proposals=saved.proposals,
        started_from=saved.started_from,
        uses_our_backbone=not any(".w_msa." in name for name in checkpoint.weights),
        uses_plain_box_heads=needs_plain_box_heads(cfg.model, checkpoint),
        prunes_stages=checkpoint.is_pruned or None,
    )
    if saved.started_from is not None:  # loading will report any misfit that is left
        spec = replace(spec, start=choose_start(cfg, spec, checkpoint)[0])
    return apply(cfg, spec)


def resolve_predicting(cfg: Config, flags: RunSpec, checkpoint: Checkpoint) -> RunSpec:
    """Add how training read its images to `flags`. `cfg` is from `trained_config`."""
    saved = checkpoint.spec
    value_range = pixels.value_range_in(apply(cfg, RunSpec(overrides=flags.overrides)), "test")
    if saved.value_range and not flags.overrides.sets("value_range"):
        value_range = saved.value_range
    spec = replace(flags, tile=saved.tile, value_range=value_range, no_flip=saved.no_flip)
    return replace(spec, category_ids=saved.category_ids)


def resolve_testing(
    cfg: Config,
    flags: RunSpec,
    data: RunData,
    checkpoint: Checkpoint,
    machine: Machine = Machine(),  # noqa: B008 (it cannot be changed)
    show_dir: Path | None = None,
) -> tuple[RunSpec, Notes]:
    """Return the whole spec of `test`, and what to tell the user. See `resolve` for arguments."""
    saved, splits, notes = checkpoint.spec, data.splits["test"], Notes()
    spec = replace(
        resolve_predicting(cfg, flags, checkpoint),
        phases=("test",),
        data=data.locations,
        load_from=checkpoint.source,
        workers=machine.workers,
        execution=execution_on(machine.device, flags.execution),
    )
    if data.given and not checkpoint.classes:
        spec = replace(spec, classes=data.given["test"].annotations.classes)
    scored = flags.max_detections or saved.scored_detections or saved.max_detections
    if spec.tile:  # the model's limit is for one tile
        scored = max(limits.limit_for(limits.most_objects_in(splits)), scored or 0)
    spec = replace(spec, scored_detections=scored)
    draft = apply(cfg, spec)
    if not (splits and any(map(is_standard_coco, metrics_of(draft, "test")))):
        spec = replace(spec, mmdet_draws_to=show_dir)

    notes.info(f"Checkpoint: {checkpoint.source}")
    if saved.boxes_only:
        notes.warn("The checkpoint was trained without masks, so boxes alone are scored.")
    if size := test_scale(draft):
        notes.info(f"Scoring at image size {max(size)}x{min(size)}.")
    if spec.tile:
        notes.info(f"Scoring in tiles of {spec.tile} pixels, as in training.")
    if spec.tta:
        spec = _with_views(draft, spec, notes)
    notes += data.notes
    notes.warn(limits.describe_limit(draft.model, limits.most_objects_in(splits, spec.tile)))
    images = (image for split in splits for image in split.annotations.images)
    has_no_range = spec.value_range is None and not pixels.takes_raw_files(draft)
    if has_no_range and any(image.has_high_bit_depth for image in images):
        notes.warn(
            "The checkpoint knows no range for images of over 8 bits, so their high byte is kept. "
            "That leaves 10- to 14-bit data nearly black."
        )
    notes.warn(*options_without_effect(draft))
    return spec, notes


def _with_views(draft: Config, spec: RunSpec, notes: Notes) -> RunSpec:
    spec = replace(spec, views=views_of(draft, spec.no_flip))
    metrics = [type_name(node) for node in nested_dicts(draft.test_evaluator) if "type" in node]
    if others := [name for name in metrics if name != "NamedCocoMetric"]:
        raise InputError(f"--tta gives boxes and masks for COCO's metric, not for {others[0]}.")
    count = sum(len(view.flips) for view in spec.views)
    whose = " of the config's tta_pipeline" if draft.get("tta_pipeline") else ""
    unmirrored = " None is mirrored, as training had --no-flip." if spec.no_flip else ""
    notes.info(f"Test-time augmentation merges {count} views{whose}.{unmirrored}")
    return spec


def choose_start(cfg: Config, spec: RunSpec, checkpoint: Checkpoint) -> tuple[Start, str]:
    """Return what the config takes from a trained detector, and how they still differ, if so."""
    own = vetted_config(checkpoint)
    anchors = len(checkpoint.weights.get("rpn_head.rpn_cls.bias", ()))
    start = Start(None if own is None else own.model, anchors)
    draft = apply(cfg, replace(spec, start=start))
    mismatch = describe_misfit(draft, checkpoint)
    if mismatch and own is not None and (draft.get("from_detector") or {}).get("take_its_model"):
        is_mask_rcnn = masks.predicts_masks(own.model) or checkpoint.spec.boxes_only
        if "rpn_head" in own.model and is_mask_rcnn:
            start = start._replace(replaces_model=True)
            mismatch = describe_misfit(apply(cfg, replace(spec, start=start)), checkpoint)
    return start, mismatch


def misfit_error(cfg: Config, checkpoint: Checkpoint, mismatch: str) -> InputError:
    """Return the refusal of a start, with the name of a config that would take it."""
    fitting = "the config that it was trained with"
    if checkpoint.published:
        fitting = checkpoint.published.config
    elif (own := vetted_config(checkpoint)) is not None and own.filename:
        fitting = Path(own.filename).stem
    return InputError(
        f"{checkpoint.source} does not fit the model of {cfg.filename}; {mismatch}. Train "
        f"{fitting} from it, or load only what fits with --cfg-options "
        f"load_from={checkpoint.source}"
    )
