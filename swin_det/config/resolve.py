"""Work out a training run's choices from its flags, config, data and checkpoint.

Nothing here changes its arguments, reads an image or writes a file. To see what the flags and
`--cfg-options` have made of the config, a rule looks at a draft: the result of `apply` so far.
"""

from dataclasses import replace
from math import ceil
from pathlib import Path

from mmengine.config import Config

from swin_det.config import earlier_lite, flips, limits, masks, pixels, schedule
from swin_det.config.apply import apply
from swin_det.config.classes import training_classes
from swin_det.config.image_size import rounded_size, test_scale
from swin_det.config.model import has_mmdets_swin
from swin_det.config.runtime import (
    Machine,
    execution_on,
    has_mixed_precision,
    options_without_effect,
)
from swin_det.config.trained import choose_start, misfit_error
from swin_det.config_dicts import datasets_of, type_name
from swin_det.constants import COCO_MAX_DETECTIONS
from swin_det.data.geometry import tiles
from swin_det.data.labels.holdout import fingerprint
from swin_det.data.labels.splits import RunData
from swin_det.data.labels.summary import small_objects_note
from swin_det.data.media import bit_depth
from swin_det.errors import InputError, Notes, some_of
from swin_det.run_spec import HoldOut, RunSpec
from swin_det.weights.checkpoint import Checkpoint

_DETECTION_LIMITS = [
    f"model.test_cfg.{key}" for key in ("rcnn.max_per_img", "max_per_img", "max_per_image")
]
_PROPOSAL_LIMIT = "model.test_cfg.rpn.max_per_img"


def resolve(
    cfg: Config,
    flags: RunSpec,
    data: RunData,
    checkpoint: Checkpoint | None = None,
    machine: Machine = Machine(),  # noqa: B008 (it cannot be changed)
) -> tuple[RunSpec, Notes]:
    """Return the whole spec of a training run, and what to tell the user about it.

    Args:
        cfg: The config, as its file has it.
        flags: What the user asked for; see `RunSpec.of_flags`.
        data: The run's labels, from `read_training_data`.
        checkpoint: The run to go on with if `flags.resume`, else any weights to start from.
        machine: What the run has to work with.
    """
    notes = Notes(data.notes)
    resumed = checkpoint.spec if checkpoint and flags.resume else None
    spec = replace(flags, phases=("train", "val"), workers=machine.workers)
    spec = _with_data(cfg, spec, data, notes)
    if checkpoint is not None:
        spec = _with_checkpoint(cfg, spec, checkpoint, notes)

    draft = apply(cfg, spec)
    spec = _with_value_range(draft, spec, data, checkpoint, notes)
    spec = _with_pixels(draft, spec, data, notes)
    spec = _with_masks(draft, spec, data, notes)
    spec = _with_length(cfg, draft, spec, data, resumed, notes)
    spec = _with_batches(draft, spec, data, resumed, machine)
    spec = _with_limits(draft, spec, data, notes)
    spec = _with_precision(draft, spec, checkpoint if resumed else None, machine, notes)
    spec = replace(spec, execution=execution_on(machine.device, spec.execution))
    notes.warn(*options_without_effect(draft))
    return replace(spec, fuses_optimizer=machine.device in ("cpu", "cuda")), notes


def _with_precision(
    draft: Config, spec: RunSpec, resumed: Checkpoint | None, machine: Machine, notes: Notes
) -> RunSpec:
    """Add mixed precision on a GPU for a config with `auto_amp`, and drop what a CPU cannot do."""
    wrapper = type_name(draft.optim_wrapper) if "type" in draft.optim_wrapper else "OptimWrapper"
    # mmengine's mixed precision refuses a CPU, where 16 bits are seldom faster.
    if machine.device == "cpu" and wrapper == "AmpOptimWrapper":
        notes.warn(
            "The config's AmpOptimWrapper needs a GPU, so this run is in fp32. --amp gives bf16."
        )
        return replace(spec, falls_back_to_fp32=True)
    is_chosen = spec.no_amp or spec.overrides.sets("optim_wrapper.type")
    is_plain = wrapper == "OptimWrapper" and "optimizer" in draft.optim_wrapper
    if is_chosen or not (is_plain and machine.device == "cuda" and draft.get("auto_amp")):
        return spec
    if resumed and not has_mixed_precision(resumed.config):
        notes.info("The run was in fp32, and goes on so. --amp gives mixed precision.")
        return spec
    notes.info("This config trains in mixed precision on a GPU. --no-amp gives fp32.")
    return replace(spec, amp=True)


def _with_data(cfg: Config, spec: RunSpec, data: RunData, notes: Notes) -> RunSpec:
    """Add the data's place, classes and hold-out, and the size at which the model sees it."""
    if spec.tile is not None:
        tiles.check_side(spec.tile)
    if asked := spec.image_size or (spec.tile and (spec.tile, spec.tile)):
        spec = replace(spec, image_size=(size := rounded_size(cfg, asked)))
        if sorted(size) != sorted(asked):
            notes.info("The image size is rounded up to {}x{} for the neck.".format(*size))
    if data.given:
        classes, things_only = data.given["train"].whole_file.classes, masks.learns_stuff(cfg)
        spec = replace(spec, data=data.locations, classes=classes, things_only=things_only)
        if things_only:
            notes.warn("--data has no stuff maps, so the parts that learn them are left out.")
    if not data.splits["train"]:
        return spec
    first, hold_out = data.splits["train"][0], None
    if first.location.part is not None and not first.location.sets:
        hold_out = HoldOut(fingerprint(first.whole_file), first.location.covers_classes)
    ids = tuple((name, key) for key, name in first.annotations.categories.items())
    return replace(spec, category_ids=ids, hold_out=hold_out, trained_on=data.identity)


def _with_checkpoint(cfg: Config, spec: RunSpec, checkpoint: Checkpoint, notes: Notes) -> RunSpec:
    """Add what the config must take over for the checkpoint's weights to load."""
    spec = replace(spec, load_from=checkpoint.source)
    if spec.resume or checkpoint.is_pruned:
        spec = replace(spec, prunes_stages=checkpoint.is_pruned)
    draft = apply(cfg, spec)
    classes, saved = training_classes(draft), checkpoint.classes or ()
    if saved != classes and sorted(saved) == sorted(classes):  # its classes keep their places
        spec = replace(spec, classes=saved)
    if earlier_lite.needs_plain_box_heads(draft.model, checkpoint):
        spec = replace(spec, uses_plain_box_heads=True)
        notes.info(
            f"{checkpoint.source} has mmdet's box heads, so this run keeps those. A run from "
            "ImageNet's weights gets EdgeBBoxHead, which places boxes more tightly."
        )
    if spec.resume and earlier_lite.needs_adamw(draft, checkpoint):
        spec = replace(spec, uses_adamw=True)
        notes.info("The run began with AdamW, and goes on with it in place of MuonAdamW.")
    if spec.resume:
        spec = _resuming(draft, spec, checkpoint, notes)
    if spec.started_from is None:
        return spec

    # A resumed run's checkpoint stands in for the detector that it started from.
    if has_mmdets_swin(draft.model):
        spec = replace(spec, uses_our_backbone=True)
        notes.info("SwinBackbone stands in for mmdet's SwinTransformer, and computes the same.")
    before = apply(cfg, spec).model
    start, mismatch = choose_start(cfg, spec, checkpoint)
    if mismatch:
        raise misfit_error(cfg, checkpoint, mismatch)
    spec = replace(spec, start=start)
    if start.replaces_model:
        notes.info(f"The model is that of {checkpoint.source}.")
    elif apply(cfg, spec).model != before:
        notes.info(f"The anchors and box coding are those of {checkpoint.source}.")
    return spec


def _resuming(draft: Config, spec: RunSpec, checkpoint: Checkpoint, notes: Notes) -> RunSpec:
    """Add the seed and the start of the run that goes on."""
    assert checkpoint.progress is not None
    saved, seed = checkpoint.spec, checkpoint.progress.seed
    if spec.started_from and not _is_same_source(spec.started_from, saved.started_from):
        began = f"started from {saved.started_from}" if saved.started_from else "had no --from"
        raise InputError(
            f"--resume goes on with the run in {checkpoint.source}, which {began}. Leave out "
            f"--from to do so, or leave out --resume to start anew from {spec.started_from}."
        )
    if (draft.get("randomness") or {}).get("seed") not in (None, seed):
        notes.warn(f"The run continues with the checkpoint's seed, {seed}.")
    if saved.image_size != spec.image_size:
        notes.warn(f"--image-size changes from {saved.image_size} to {spec.image_size}.")
    return replace(spec, seed=seed, started_from=saved.started_from)


def _is_same_source(one: str, other: str | None) -> bool:
    if other is None:
        return False
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()


def _with_value_range(
    draft: Config, spec: RunSpec, data: RunData, checkpoint: Checkpoint | None, notes: Notes
) -> RunSpec:
    """Add the range of images with over 8 bits. Trained weights expect the one that they had."""
    stated, found = pixels.value_range_in(draft, "train"), data.value_range
    earlier = checkpoint.spec.value_range if checkpoint else None
    value_range = stated or found
    if spec.resume:
        value_range = earlier
    elif earlier and not stated and found and not bit_depth.fits(found, earlier):
        notes.warn(
            "The detector to start from was trained on values from {:g} to {:g}, and this data's "
            "run from {:g} to {:g}, so the range changes.".format(*earlier, *found)
        )
    elif earlier and not stated:
        value_range = earlier
        notes.info("The range of values is that of the detector to start from.")
    if value_range is not None:
        notes.info("Images of over 8 bits are scaled from {:g} to {:g}.".format(*value_range))
    return replace(spec, value_range=value_range)


def _with_pixels(draft: Config, spec: RunSpec, data: RunData, notes: Notes) -> RunSpec:
    """Add the tiles, and leave out or warn of the training steps that do not suit the data."""
    if flips.has_flips(draft) and (handed := flips.handed_classes(training_classes(draft))):
        notes.warn(
            f"Training mirrors images, but the classes {some_of(map(repr, handed))} seem to tell "
            "left from right. If they do, they cannot be learnt so: give --no-flip."
        )
    if drops_jitter := pixels.has_unfit_colour_jitter(draft):
        notes.warn("YOLOXHSVRandomAug is left out, as the images are not loaded as 8-bit colour.")
    own_tiles = (dataset.get("tile") for dataset in datasets_of(draft, "train"))
    tile = spec.tile or next(filter(None, own_tiles), None)
    if tile is None and (size := test_scale(draft)):
        notes.warn(*(small_objects_note(labels, size) for labels in data.training_labels))
    return replace(spec, tile=tile, drops_colour_jitter=drops_jitter)


def _with_masks(draft: Config, spec: RunSpec, data: RunData, notes: Notes) -> RunSpec:
    """Add whether masks are trained, and the forms that they come in."""
    labels, cause, hint = data.training_labels, "", ""
    forms = {type(i.segmentation) for each in labels for i in each.instances if not i.iscrowd}
    spec = replace(spec, has_rle_masks=dict in forms, lacks_some_masks=type(None) in forms)
    if not masks.wants_masks(draft):
        return spec
    if spec.start and spec.start.replaces_model and not masks.predicts_masks(draft.model):
        cause = "The detector to start from has no masks"
    elif labels and not any(each.has_masks for each in labels):
        cause = "The training data has no masks"
    elif steps := masks.steps_without_masks(draft):
        cause = f"{' and '.join(steps)} cannot move masks"
        hint = " CachedMosaic, CachedMixUp and Rotate keep them."
    else:
        return spec
    masks.require_optional_masks(draft, cause)
    notes.warn(f"{cause}, so this run trains and scores boxes alone.{hint}")
    return replace(spec, boxes_only=True)


def _with_length(
    cfg: Config, draft: Config, spec: RunSpec, data: RunData, resumed: RunSpec | None, notes: Notes
) -> RunSpec:
    """For a config with `auto_epochs`, add the length that suits the data, and when to validate."""
    usual, length = draft.get("auto_epochs"), draft.train_cfg.get("max_epochs")
    if not (usual and length):
        return spec
    is_chosen = "epochs" in spec.given or spec.overrides.sets("train_cfg.max_epochs")
    if length == usual and not is_chosen and (images := data.samples_in_epoch(spec.tile)):
        if schedule.epochs_named_in(draft) != schedule.epochs_named_in(cfg):
            notes.info(f"--cfg-options sets the schedule, so the run keeps its {length} epochs.")
        else:
            length = (resumed and resumed.epochs) or schedule.epochs_for(images, usual)
            spec = replace(spec, epochs=length)
            notes.info(f"{images} images get {length} epochs; --epochs sets another length.")
    return replace(spec, val_interval=ceil(length / schedule.VALIDATIONS))


def _with_batches(
    draft: Config, spec: RunSpec, data: RunData, resumed: RunSpec | None, machine: Machine
) -> RunSpec:
    """Add the total batch size, and a warm-up that is a small part of the run."""
    batch, steps = draft.train_dataloader.get("batch_size", 1), draft.train_cfg.get("max_iters")
    length = steps or draft.train_cfg.get("max_epochs")
    if spec.epochs is not None and "epochs" not in spec.given:  # the draft does not have it yet
        length = spec.epochs
    if not (isinstance(batch, int) and batch > 0):
        raise InputError(f"The batch size must be a whole number above 0, not {batch!r}.")
    total, warm_up = batch * machine.processes, None
    if resumed is not None:
        warm_up = resumed.warm_up_steps
    elif (data.given or "epochs" in spec.given) and data.splits["train"]:
        if not (isinstance(length, int | float) and length > 0):
            raise InputError(f"The run's length must be above 0, not {length!r}.")
        steps = steps or ceil(data.samples_in_epoch(spec.tile) / total) * ceil(length)
        warm_up = schedule.warm_up_for(steps)
    return replace(spec, total_batch_size=total, warm_up_steps=warm_up)


def _with_limits(draft: Config, spec: RunSpec, data: RunData, notes: Notes) -> RunSpec:
    """Add limits on detections and proposals that hold the fullest image of `--data`."""
    splits = [*data.splits["train"], *data.splits["val"]]
    most = limits.most_objects_in(splits, spec.tile)
    is_chosen = "max_detections" in spec.given or spec.overrides.sets(*_DETECTION_LIMITS)
    limit = limits.max_detections_of(draft.model) or COCO_MAX_DETECTIONS
    if data.given and not is_chosen and most > min(limit, COCO_MAX_DETECTIONS):
        spec = replace(spec, max_detections=max(limits.limit_for(most), limit))
        draft = apply(draft, RunSpec(max_detections=spec.max_detections))
        notes.info(
            f"An image has {most} objects, so --max-detections is set to {spec.max_detections}."
        )
    notes.warn(limits.describe_limit(draft.model, most))

    wanted = limits.PROPOSALS_PER_OBJECT * most
    may_raise = draft.get("auto_proposals") and not spec.overrides.sets(_PROPOSAL_LIMIT)
    if data.given and may_raise and 0 < (limits.proposal_count(draft.model) or 0) < wanted:
        spec = replace(spec, proposals=wanted)
        notes.info(f"An image has {most} objects, so testing keeps {wanted} proposals.")

    scored = spec.max_detections
    if spec.tile:  # the model's limit is for one tile
        scored = max(limits.limit_for(limits.most_objects_in(splits)), scored or 0)
    return replace(spec, scored_detections=scored)
