"""Find before the first step what would fail later, or under another name."""

import warnings
from typing import Any

import torch
from mmengine.runner import Runner

from swin_det.compat import mmcv_ops
from swin_det.config.classes import counted_heads
from swin_det.config.loading import config_errors, nested_dicts
from swin_det.config.vetting import type_name
from swin_det.engine.faults import PREDICTING_REMEDY, explaining_faults, unwrapped
from swin_det.engine.large_masks import as_rle, compact_masks
from swin_det.engine.tiling import in_tiles
from swin_det.errors import InputError, MissingOpError, some_of
from swin_det.models.trunk import SwinTrunk

_TRIAL_SIDE = 256
_ROTATED_NMS = ("nms_rotated", "nms_quadri")


def require_class_count(model_cfg: Any, classes: tuple[str, ...]) -> None:
    for head, key in counted_heads(model_cfg):
        if classes and head[key] != len(classes) and not head.get("class_agnostic"):
            raise InputError(
                f"The data set's metainfo names {len(classes)} classes "
                f"({some_of(map(repr, classes))}), but {type_name(head)} has {key}={head[key]}. "
                "Make them agree, or give --data, which sets both."
            )


@torch.no_grad()
def rehearse(runner: Runner) -> None:
    """Predict one validation image. It changes nothing, as every step draws its own seed."""
    model = unwrapped(runner.model)
    was_training = model.training
    model.eval()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* weights are random until")  # they are loaded next
        _rehearse(runner, model)
    model.train(was_training)


def _rehearse(runner: Runner, model: Any) -> None:
    _require_fitting_neck(model, runner.cfg.model)
    # An untrained model may find nothing to suppress.
    for node in nested_dicts(runner.cfg.model) if mmcv_ops.is_supplied() else ():
        if node.get("type") in _ROTATED_NMS:
            raise MissingOpError(node["type"])
    if runner.val_loop is not None:
        loader = runner.val_dataloader
        with config_errors("The model cannot predict"), explaining_faults(PREDICTING_REMEDY):
            sample, side = loader.dataset[0], runner.cfg.get("tile")
            if side:
                sample["inputs"] = sample["inputs"][:side, :side]
            with in_tiles(model, runner.cfg, "val"), compact_masks(model, as_rle):
                model.val_step(loader.collate_fn([sample]))


def _require_fitting_neck(model: Any, model_cfg: Any) -> None:
    backbone = getattr(model, "backbone", None)
    neck = next(nested_dicts(model_cfg.get("neck") or model_cfg.get("panoptic_head")), {})
    if not isinstance(backbone, SwinTrunk) or "in_channels" not in neck:
        return
    spec, taken = backbone.spec, neck["in_channels"]
    widths = [spec.widths[stage] for stage in sorted(spec.out_indices)]
    if widths == (list(taken) if isinstance(taken, list | tuple) else [taken]):
        return
    image = backbone.patch_embed.proj.weight.new_zeros(1, spec.in_channels, *[_TRIAL_SIDE] * 2)
    try:  # a neck may skip some maps, or list them coarsest first
        (model.neck if model.with_neck else model.panoptic_head.pixel_decoder)(backbone(image))
    except (AssertionError, IndexError, RuntimeError) as error:
        raise InputError(
            f"The neck ({type_name(neck)}) has in_channels={taken}, but the backbone's "
            f"out_indices={spec.out_indices} gives maps of {widths} channels. Change one of them."
        ) from error
    except TypeError:  # a pixel decoder that takes more than maps; the first step will tell
        return
