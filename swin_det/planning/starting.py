"""`--from`: what a config takes from a trained detector, and whether the two then fit."""

from dataclasses import replace
from pathlib import Path

from mmengine.config import Config

from swin_det.choices import Plan, Start
from swin_det.config import masks
from swin_det.config.apply import apply
from swin_det.config.classes import COCO_NAMES
from swin_det.config.loading import config_errors
from swin_det.config.parts import is_swin_variant
from swin_det.config_dicts import type_name
from swin_det.errors import InputError
from swin_det.planning.building import class_layers, weights_outline
from swin_det.planning.saved import vetted_config, vetted_conventions
from swin_det.plugin.detectors import plain_name
from swin_det.weights.checkpoint import Checkpoint
from swin_det.weights.fitting import describe_mismatch, is_past_stage
from swin_det.weights.layouts import (
    BIAS_TABLE,
    Weights,
    find_swin,
    stage_count,
    swin_prefixes,
    under_prefix,
    with_prefix,
)
from swin_det.weights.zoo import GROUNDING_DINO_RECIPE, MASK2FORMER_RECIPE

_RECIPES = dict(
    AcceleratedMask2Former=MASK2FORMER_RECIPE, PromptedGroundingDINO=GROUNDING_DINO_RECIPE
)


def choose_start(cfg: Config, plan: Plan, checkpoint: Checkpoint) -> tuple[Start, str]:
    """Return what the config takes from a trained detector, and how they still differ, if so."""
    own = vetted_config(checkpoint)
    start = Start(vetted_conventions(checkpoint) if own is None else own.model)
    if own is not None and is_of_same_family(cfg, checkpoint):  # shapes show only some settings
        start = start._replace(replaces_model=True)
    draft = apply(cfg, replace(plan, start=start))
    mismatch = _describe_misfit(draft, checkpoint)
    if mismatch and own is not None and (draft.get("from_detector") or {}).get("take_its_model"):
        is_mask_rcnn = masks.predicts_masks(own.model) or checkpoint.record.boxes_only
        if "rpn_head" in own.model and "rpn_head" in draft.model and is_mask_rcnn:
            start = start._replace(replaces_model=True)
            mismatch = _describe_misfit(apply(cfg, replace(plan, start=start)), checkpoint)
    return start, mismatch


def is_of_same_family(cfg: Config, checkpoint: Checkpoint) -> bool:
    """Return whether the config is a transformer's recipe, and the checkpoint one of its kind."""
    if "rpn_head" in cfg.model or not (cfg.get("from_detector") or {}).get("take_its_model"):
        return False
    own = vetted_config(checkpoint)
    return own is not None and plain_name(type_name(own.model)) == plain_name(type_name(cfg.model))


def misfit_error(cfg: Config, checkpoint: Checkpoint, mismatch: str) -> InputError:
    """Return the refusal of a start, with the name of a config that would take it."""
    fitting = "the config that it was trained with"
    if checkpoint.published:
        fitting = checkpoint.published.config
    elif (own := vetted_config(checkpoint)) is not None and own.filename:
        fitting = Path(own.filename).stem
    elif own is not None:
        fitting = _RECIPES.get(type_name(own.model), fitting)
    return InputError(
        f"{checkpoint.source} does not fit the model of {cfg.filename}; {mismatch}. Train "
        f"{fitting} from it, or load only what fits with --cfg-options "
        f"load_from={checkpoint.source}"
    )


def _describe_misfit(cfg: Config, checkpoint: Checkpoint) -> str:
    """Say how the weights differ from those of the config's model; empty if they fit. Classes and
    windows may differ, and either side may lack the mask branch."""
    with config_errors(f"Cannot build the model of {cfg.filename}"):
        wanted = weights_outline(cfg.model, len(checkpoint.classes or COCO_NAMES))
        free = class_layers(cfg.model) if checkpoint.classes is None else {}
    given = checkpoint.weights
    if len(swin_prefixes(given)) == 1:
        found = find_swin(given, checkpoint.source)
        swin = found.swin
        if (cfg.model.get("backbone") or {}).get("prune_unused_stages"):
            stages = stage_count(under_prefix(wanted, "backbone."))
            swin = {name: value for name, value in swin.items() if not is_past_stage(name, stages)}
        given = with_prefix(swin, "backbone.") | found.others
    if is_swin_variant(cfg.model.get("backbone")):  # it checks the file itself, as it loads
        wanted, given = (
            {k: v for k, v in each.items() if not k.startswith("backbone.")}
            for each in (wanted, given)
        )
    both_have_masks = all(any(".mask_head." in name for name in each) for each in (wanted, given))

    def compared(weights: Weights) -> Weights:
        names = (name for name in weights if name not in free and not name.endswith(BIAS_TABLE))
        return {k: weights[k] for k in names if both_have_masks or ".mask_head." not in k}

    return describe_mismatch(compared(wanted), compared(given))
