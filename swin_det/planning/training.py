"""Work out a training run's choices from its flags, config, data and checkpoint.

Nothing here changes its arguments, reads an image or writes a file. To see what the flags and
`--cfg-options` have made of the config, a rule looks at a draft: the result of `apply` so far.
"""

from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import Path

from mmengine.config import Config

from swin_det.choices import HoldOut, Plan, Request, RunRecord
from swin_det.config import flips, limits, masks, parts, pixels, runtime, schedule
from swin_det.config.apply import apply
from swin_det.config.classes import describe_prompt, takes_prompts, training_classes
from swin_det.config.image_size import fixed_anchors, rounded_size, test_scale
from swin_det.config.runtime import Machine
from swin_det.config_dicts import datasets_of, type_name
from swin_det.constants import COCO_MAX_DETECTIONS, CONFIGS
from swin_det.data.geometry import tiles
from swin_det.data.labels.earlier_holdout import fingerprint
from swin_det.data.labels.splits import RunData
from swin_det.data.labels.summary import small_objects_note
from swin_det.data.media import bit_depth
from swin_det.errors import InputError, some_of
from swin_det.evaluation.coco import limit_for, scoring_limit
from swin_det.evaluation.selection import require_fitting_range
from swin_det.log import Notes
from swin_det.planning import earlier_lite
from swin_det.planning.starting import choose_start, misfit_error
from swin_det.prompts import names_in
from swin_det.weights.checkpoint import Checkpoint
from swin_det.work_folder import BEST

_DETECTION_LIMITS = [
    f"model.test_cfg.{key}" for key in ("rcnn.max_per_img", "max_per_img", "max_per_image")
]
_PROPOSAL_LIMIT = "model.test_cfg.rpn.max_per_img"


def plan_training(
    cfg: Config,
    request: Request,
    data: RunData,
    checkpoint: Checkpoint | None = None,
    resumes: bool = False,
    machine: Machine = Machine(),  # noqa: B008 (it cannot be changed)
) -> tuple[Plan, Notes]:
    """Return the plan of a training run, and what to tell the user about it.

    Args:
        cfg: The config, as its file has it.
        request: What the user asked for.
        data: The run's labels, from `read_training_data`.
        checkpoint: Any weights to start from, or the run to go on with.
        resumes: Whether the checkpoint is the latter.
        machine: What the run has to work with.
    """
    notes = Notes(data.notes)
    plan = Plan.of(request, phases=("train", "val"), workers=machine.workers)
    if checkpoint and (resumes or request.started_from):
        plan = _inheriting(cfg, plan, checkpoint, resumes, notes)
    plan = _with_data(cfg, plan, data, notes)
    resumed = None
    if checkpoint and resumes:
        plan, resumed = _resuming(cfg, plan, checkpoint, notes), checkpoint.record
    if checkpoint:
        plan = _with_checkpoint(cfg, plan, checkpoint, notes)

    draft = apply(cfg, plan)
    _check_prompt(draft, request, checkpoint, notes)
    plan = _with_value_range(draft, plan, data, checkpoint, notes)
    plan = _with_masks(draft, plan, data, resumed, notes)
    plan = _with_pixels(draft, plan, data, notes)
    plan = _with_length(cfg, draft, plan, data, resumed, notes)
    plan = _with_batches(draft, plan, data, resumed, machine)
    plan = _with_limits(draft, plan, data, notes)
    plan = _with_precision(draft, plan, checkpoint if resumes else None, machine, notes)
    if machine.device in ("cpu", "cuda"):
        plan = plan.editing(runtime.fuse_adamw)
    notes.warn(*runtime.options_without_effect(draft))
    return replace(plan, execution=runtime.execution_on(machine.device, request.execution)), notes


def _check_prompt(draft: Config, request: Request, start: Checkpoint | None, notes: Notes) -> None:
    if not takes_prompts(draft.model):
        return
    if start is None:
        raise InputError(
            f"{draft.filename} fine-tunes a trained model. Name one, as in "
            "--from hf://IDEA-Research/grounding-dino-tiny"
        )
    classes = names_in(draft.model.prompt)
    if unknown := [repr(name) for name in names_in(request.prompt) if name not in classes]:
        raise InputError(
            f"--prompt names {some_of(unknown)}, and the data's classes are "
            f'{some_of(map(repr, classes), 20)}. Write "NAME=words" to give one other words.'
        )
    notes.info(describe_prompt(draft.model))


def _with_precision(
    draft: Config, plan: Plan, resumed: Checkpoint | None, machine: Machine, notes: Notes
) -> Plan:
    """Add mixed precision on a GPU for a config with `auto_amp`, and drop what a CPU cannot do."""
    wrapper = type_name(draft.optim_wrapper) if "type" in draft.optim_wrapper else "OptimWrapper"
    # mmengine's mixed precision refuses a CPU, where 16 bits are seldom faster.
    if machine.device == "cpu" and wrapper == "AmpOptimWrapper":
        notes.warn(
            "The config's AmpOptimWrapper needs a GPU, so this run is in fp32. --amp gives bf16."
        )
        return plan.editing(runtime.use_fp32)
    is_chosen = plan.request.amp is False or plan.request.overrides.sets("optim_wrapper.type")
    is_plain = wrapper == "OptimWrapper" and "optimizer" in draft.optim_wrapper
    if is_chosen or not (is_plain and machine.device == "cuda" and draft.get("auto_amp")):
        return plan
    if resumed and not runtime.has_mixed_precision(resumed.config):
        notes.info("The run was in fp32, and goes on so. --amp gives mixed precision.")
        return plan
    notes.info("This config trains in mixed precision on a GPU. --no-amp gives fp32.")
    return replace(plan, amp=True)


def _inheriting(
    cfg: Config, plan: Plan, checkpoint: Checkpoint, resumes: bool, notes: Notes
) -> Plan:
    """Add the checkpoint's image size, tiles and flips, wherever the user has not chosen others."""
    request, saved, size = plan.request, checkpoint.record, checkpoint.record.image_size
    is_shipped = Path(cfg.filename).resolve().parent == CONFIGS
    if size is None and is_shipped and not resumes and "cfg_dict" in checkpoint.meta:
        size = test_scale(checkpoint.config)  # its own config chose that
    own_size = test_scale(cfg)
    if size and not resumes and sorted(size) == sorted(own_size or ()):
        size = saved.image_size
    keeps_tiles = request.tile is None or (request.tile or None) == saved.tile
    can_scale = own_size is not None and not fixed_anchors(cfg.model)
    taken = []
    if saved.tile and request.tile is None:
        plan = plan.recording(tile=saved.tile)
        taken.append(f"--tile {saved.tile}")
    if size and request.image_size is None and keeps_tiles and can_scale:
        plan = plan.recording(image_size=size)
        taken.append(f"--image-size {max(size)} {min(size)}")
    if saved.no_flip and request.no_flip is None:
        plan = plan.recording(no_flip=True)
        taken.append("--no-flip")
    if taken:
        notes.info(f"As for {checkpoint.source}, this run has {' '.join(taken)}.")
    return plan


def _with_data(cfg: Config, plan: Plan, data: RunData, notes: Notes) -> Plan:
    """Add the data's place, classes and hold-out, and the size at which the model sees it."""
    if plan.record.tile:
        tiles.check_side(plan.record.tile)
    else:
        plan = plan.recording(tile=None)
    if asked := plan.record.image_size or (
        plan.record.tile and (plan.record.tile, plan.record.tile)
    ):
        plan = plan.recording(image_size=(size := rounded_size(cfg, asked)))
        if sorted(size) != sorted(asked):
            notes.info("The image size is rounded up to {}x{} for the neck.".format(*size))
    if data.given:
        classes, things_only = data.given["train"].whole_file.classes, masks.learns_stuff(cfg)
        plan = replace(plan, data=data.locations, classes=classes).recording(
            things_only=things_only, data_folders=data.folders
        )
        if things_only:
            notes.warn("--data has no stuff maps, so the parts that learn them are left out.")
    if not data.splits["train"]:
        return plan
    first, hold_out = data.splits["train"][0], None
    if data.seen is None and first.location.part is not None and not first.location.sets:
        hold_out = HoldOut(fingerprint(first.whole_file), first.location.covers_classes)
    ids = tuple((name, key) for key, name in first.annotations.categories.items())
    plan = replace(plan, lists_split=data.listing is not None)
    if data.splits["val"] and not any(split.annotations.images for split in data.splits["val"]):
        plan = plan.editing(runtime.drop_validation)
        notes.warn(
            "No labelled picture is left that is not trained on, so this run has no "
            f"validation and no {BEST}. Label more images to get scores."
        )
    return plan.recording(
        category_ids=ids, seen=data.seen, hold_out=hold_out, trained_on=data.identity
    )


def _with_checkpoint(cfg: Config, plan: Plan, checkpoint: Checkpoint, notes: Notes) -> Plan:
    """Add what the config must take over for the checkpoint's weights to load."""
    plan = replace(plan, load_from=checkpoint.source)
    if plan.resumes or checkpoint.is_pruned:
        plan = plan.editing(lambda cfg: parts.set_pruning(cfg.model, checkpoint.is_pruned))
    draft = apply(cfg, plan)
    classes, saved = training_classes(draft), checkpoint.classes or ()
    if saved != classes and sorted(saved) == sorted(classes):  # its classes keep their places
        plan = replace(plan, classes=saved)
    if earlier_lite.needs_plain_box_heads(draft.model, checkpoint):
        plan = plan.editing(lambda cfg: earlier_lite.use_plain_box_heads(cfg.model))
        notes.info(
            f"{checkpoint.source} has mmdet's box heads, so this run keeps those. A run from "
            "ImageNet's weights gets EdgeBBoxHead, which places boxes more tightly."
        )
    if plan.resumes and earlier_lite.needs_adamw(draft, checkpoint):
        plan = plan.editing(lambda cfg: cfg.optim_wrapper.optimizer.update(type="AdamW"))
        notes.info("The run began with AdamW, and goes on with it in place of MuonAdamW.")
    if plan.record.started_from is None:
        return plan

    # A resumed run's checkpoint stands in for the detector that it started from.
    if parts.has_mmdets_swin(draft.model):  # first, as only our backbone can be pruned
        plan = replace(plan, edits=(lambda cfg: parts.use_our_backbone(cfg.model), *plan.edits))
        notes.info("SwinBackbone stands in for mmdet's SwinTransformer, and computes the same.")
    before = apply(cfg, plan).model
    start, mismatch = choose_start(cfg, plan, checkpoint)
    if mismatch:
        raise misfit_error(cfg, checkpoint, mismatch)
    plan = replace(plan, start=start)
    if start.replaces_model:
        notes.info(f"The model is that of {checkpoint.source}.")
    elif apply(cfg, plan).model != before:
        notes.info(f"The anchors and box coding are those of {checkpoint.source}.")
    return plan


def _resuming(cfg: Config, plan: Plan, checkpoint: Checkpoint, notes: Notes) -> Plan:
    """Add the seed and the start of the run that goes on."""
    assert checkpoint.progress is not None
    saved, seed = checkpoint.record, checkpoint.progress.seed
    if plan.record.started_from and not _is_same_source(
        plan.record.started_from, saved.started_from
    ):
        began = f"started from {saved.started_from}" if saved.started_from else "had no --from"
        raise InputError(
            f"--resume goes on with the run in {checkpoint.source}, which {began}. Leave out "
            f"--from to do so, or leave out --resume to start anew from {plan.record.started_from}."
        )
    if (apply(cfg, plan).get("randomness") or {}).get("seed") not in (None, seed):
        notes.warn(f"The run continues with the checkpoint's seed, {seed}.")
    if saved.image_size != plan.record.image_size:
        notes.warn(f"--image-size changes from {saved.image_size} to {plan.record.image_size}.")
    return replace(plan, resumed_seed=seed).recording(started_from=saved.started_from)


def _is_same_source(one: str, other: str | None) -> bool:
    if other is None:
        return False
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()


def _with_value_range(
    draft: Config, plan: Plan, data: RunData, checkpoint: Checkpoint | None, notes: Notes
) -> Plan:
    """Add the range of images with over 8 bits. Trained weights expect the one that they had."""
    stated, found = pixels.value_range_in(draft, "train"), data.value_range
    earlier = checkpoint.record.value_range if checkpoint else None
    value_range = stated or found
    if plan.resumes:
        value_range = earlier
    elif earlier and not stated and found and not bit_depth.fits(found, earlier):
        notes.warn(
            "The detector to start from was trained on values from {:g} to {:g}, and this data's "
            "run from {:g} to {:g}, so the range changes.".format(*earlier, *found)
        )
    elif earlier and not stated:
        value_range = earlier
        notes.info("The range of values is that of the detector to start from.")
    if not (stated or plan.resumes):
        require_fitting_range([split.annotations for split in data.splits["val"]], value_range)
    if value_range is not None:
        notes.info("Images of over 8 bits are scaled from {:g} to {:g}.".format(*value_range))
    return plan.recording(value_range=value_range)


def _with_pixels(draft: Config, plan: Plan, data: RunData, notes: Notes) -> Plan:
    """Add the tiles, and leave out the training steps that do not suit the data."""
    may_choose = plan.request.no_flip is None and not plan.resumes and flips.has_flips(draft)
    if may_choose and (handed := flips.handed_classes(training_classes(draft))):
        plan = plan.recording(no_flip=True)
        notes.info(
            f"The classes {some_of(map(repr, handed))} tell left from right, so images are not "
            "mirrored. If they do not, give --flip."
        )
    if pixels.has_unfit_colour_jitter(draft):
        plan = plan.editing(pixels.drop_colour_jitter)
        notes.warn("YOLOXHSVRandomAug is left out, as the images are not loaded as 8-bit colour.")
    own_tiles = (dataset.get("tile") for dataset in datasets_of(draft, "train"))
    tile = plan.record.tile or next(filter(None, own_tiles), None)
    if tile is None and (size := test_scale(draft)):
        notes.warn(*(small_objects_note(labels, size) for labels in data.training_labels))
    return plan.recording(tile=tile)


def _with_masks(
    draft: Config, plan: Plan, data: RunData, resumed: RunRecord | None, notes: Notes
) -> Plan:
    """Add whether masks are trained, and the forms that they come in."""
    labels, cause, hint = data.training_labels, "", ""
    forms = {type(i.segmentation) for each in labels for i in each.instances if not i.iscrowd}
    plan = plan.editing(
        partial(masks.allow_mask_forms, has_rle=dict in forms, lacks_some=type(None) in forms)
    )
    if not masks.wants_masks(draft):
        return plan
    had_masks = resumed and not resumed.boxes_only and forms != {type(None)}
    if plan.start and plan.start.replaces_model and not masks.predicts_masks(draft.model):
        cause = "The detector to start from has no masks"
    elif labels and not any(each.has_masks for each in labels) and not had_masks:
        cause = "The training data has no masks"
    elif steps := masks.steps_without_masks(draft):
        cause = f"{' and '.join(steps)} cannot move masks"
        hint = " CachedMosaic, CachedMixUp and Rotate keep them."
    else:
        if type(None) in forms and not resumed:
            masks.require_some_optional(draft)
        return plan
    masks.require_optional_masks(draft, cause)
    notes.warn(f"{cause}, so this run trains and scores boxes alone.{hint}")
    return plan.recording(boxes_only=True)


def _with_length(
    cfg: Config, draft: Config, plan: Plan, data: RunData, resumed: RunRecord | None, notes: Notes
) -> Plan:
    """For a config with `auto_epochs`, add the length that suits the data, and when to validate."""
    usual, length = draft.get("auto_epochs"), draft.train_cfg.get("max_epochs")
    if not (usual and length):
        return plan
    is_chosen = plan.request.epochs or plan.request.overrides.sets("train_cfg.max_epochs")
    if length == usual and not is_chosen and (images := data.samples_in_epoch(plan.record.tile)):
        if schedule.epochs_named_in(draft) != schedule.epochs_named_in(cfg):
            notes.info(f"--cfg-options sets the schedule, so the run keeps its {length} epochs.")
        else:
            length = (resumed and resumed.epochs) or schedule.epochs_for(images, usual)
            plan = plan.recording(epochs=length)
            notes.info(f"{images} images get {length} epochs; --epochs sets another length.")
    return replace(plan, val_interval=ceil(length / schedule.VALIDATIONS))


def _with_batches(
    draft: Config, plan: Plan, data: RunData, resumed: RunRecord | None, machine: Machine
) -> Plan:
    """Add the total batch size, and a warm-up that is a small part of the run."""
    batch, steps = draft.train_dataloader.get("batch_size", 1), draft.train_cfg.get("max_iters")
    length = steps or draft.train_cfg.get("max_epochs")
    if plan.record.epochs and not plan.request.epochs:  # the draft does not have it yet
        length = plan.record.epochs
    if not (isinstance(batch, int) and batch > 0):
        raise InputError(f"The batch size must be a whole number above 0, not {batch!r}.")
    total, warm_up = batch * machine.processes, None
    if resumed is not None:
        warm_up = resumed.warm_up_steps
    elif (data.given or plan.request.epochs) and data.splits["train"]:
        if not (isinstance(length, int | float) and length > 0):
            raise InputError(f"The run's length must be above 0, not {length!r}.")
        steps = steps or ceil(data.samples_in_epoch(plan.record.tile) / total) * ceil(length)
        warm_up = schedule.warm_up_for(steps)
    return plan.recording(total_batch_size=total, warm_up_steps=warm_up)


def _with_limits(draft: Config, plan: Plan, data: RunData, notes: Notes) -> Plan:
    """Add limits on detections and proposals that hold the fullest image of `--data`."""
    splits = [*data.splits["train"], *data.splits["val"]]
    most = limits.most_objects_in(splits, plan.record.tile)
    is_chosen = plan.request.max_detections or plan.request.overrides.sets(*_DETECTION_LIMITS)
    limit = limits.max_detections_of(draft.model) or COCO_MAX_DETECTIONS
    if data.given and not is_chosen and most > min(limit, COCO_MAX_DETECTIONS):
        plan = plan.recording(max_detections=(limit := max(limit_for(most), limit)))
        limits.set_max_detections(
            draft.model.get("test_cfg"), limit, limits.query_count(draft.model)
        )
        notes.info(f"An image has {most} objects, so --max-detections is set to {limit}.")
    notes.warn(limits.describe_limit(draft.model, most))

    wanted = limits.PROPOSALS_PER_OBJECT * most
    may_raise = draft.get("auto_proposals") and not plan.request.overrides.sets(_PROPOSAL_LIMIT)
    if data.given and may_raise and 0 < (limits.proposal_count(draft.model) or 0) < wanted:
        plan = plan.recording(proposals=wanted)
        notes.info(f"An image has {most} objects, so testing keeps {wanted} proposals.")

    validation = [split.annotations for split in data.splits["val"]]
    scored = scoring_limit(validation, plan.request.max_detections, plan.record.tile)
    return replace(plan, scored_detections=scored)
