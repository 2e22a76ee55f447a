"""Find before the first step what would fail later, or under another name."""

from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner

from swin_det.compat import mmcv_ops
from swin_det.config.classes import counted_heads
from swin_det.config.loading import config_errors
from swin_det.config_dicts import nested_dicts, type_name
from swin_det.engine.faults import trial_loss
from swin_det.engine.scoring_loops import ScoringLoop
from swin_det.errors import InputError, MissingOpError, some_of
from swin_det.faults import PREDICTING_REMEDY, TRAINING_REMEDY, explaining_faults
from swin_det.models.trunk import SwinTrunk
from swin_det.plugin.loading import unwrapped

_TRIAL_SIDE, _TRIAL_BATCH = 256, 2
_ROTATED_NMS = ("nms_rotated", "nms_quadri")


class DryRunHook(Hook):
    """Predicts one validation image, and computes the loss of one training batch. That changes
    nothing, as every step draws its own seed."""

    priority = "LOW"  # before an earlier run's files are set aside

    @torch.no_grad()
    def before_run(self, runner: Runner) -> None:
        """Check what needs no weights, and so no download."""
        model, model_cfg = unwrapped(runner.model), runner.cfg.model
        _require_class_count(model_cfg, runner.train_dataloader.dataset.metainfo.get("classes", ()))
        model.eval()
        _require_fitting_neck(model, model_cfg)
        if mmcv_ops.is_supplied():  # an untrained model may find nothing to suppress
            for node in nested_dicts(model_cfg):
                if type_name(node) in _ROTATED_NMS:
                    raise MissingOpError(node["type"])

    def before_train(self, runner: Runner) -> None:
        if isinstance(runner.val_loop, ScoringLoop):
            with config_errors("The model cannot predict"), explaining_faults(PREDICTING_REMEDY):
                _predict_one(runner)
        with config_errors("The model cannot compute its loss"), explaining_faults(TRAINING_REMEDY):
            _compute_one_loss(runner)
        runner.model.train()


def _predict_one(runner: Any) -> None:
    loader, side = runner.val_dataloader, runner.plan.record.tile
    sample = loader.dataset[0]
    if side:
        sample["inputs"] = sample["inputs"][:side, :side]
    runner.val_loop.predict(loader.collate_fn([sample]))


def _compute_one_loss(runner: Runner) -> None:
    loader = runner.train_dataloader
    count = min(runner.cfg.train_dataloader.get("batch_size", 1), len(loader.dataset), _TRIAL_BATCH)
    samples = [loader.dataset[index] for index in range(count)]
    # A semi-supervised batch has several branches, which only its own sampler can fill.
    if not all(torch.is_tensor(sample.get("inputs")) for sample in samples):
        return
    trial_loss(unwrapped(runner.model), loader.collate_fn(samples))


def _require_class_count(model_cfg: Any, classes: tuple[str, ...]) -> None:
    for head, key in counted_heads(model_cfg):
        if classes and head[key] != len(classes) and not head.get("class_agnostic"):
            raise InputError(
                f"The data set's metainfo names {len(classes)} classes "
                f"({some_of(map(repr, classes))}), but {type_name(head)} has {key}={head[key]}. "
                "Make them agree, or give --data, which sets both."
            )
        loss = head.get("loss_cls") or {}
        weights, wanted = loss.get("class_weight"), head[key] + (not loss.get("use_sigmoid"))
        if isinstance(weights, list | tuple) and len(weights) not in (1, wanted):
            raise InputError(
                f"{type_name(head)} has a class_weight of {len(weights)} values, and needs "
                f"{wanted}: one for each class ({some_of(map(repr, classes))}), and for a softmax "
                "a last one for the background."
            )


def _require_fitting_neck(model: Any, model_cfg: Any) -> None:
    backbone = getattr(model, "backbone", None)
    neck = next(nested_dicts(model_cfg.get("neck") or model_cfg.get("panoptic_head")), {})
    if not isinstance(backbone, SwinTrunk) or "in_channels" not in neck:
        return
    spec, taken = backbone.spec, neck["in_channels"]
    stages = sorted(spec.out_indices)
    widths = [spec.widths[stage] for stage in stages]
    if widths == (list(taken) if isinstance(taken, list | tuple) else [taken]):
        return
    zeros = backbone.patch_embed.proj.weight.new_zeros
    maps = tuple(zeros(1, spec.widths[n], *[_TRIAL_SIDE >> (n + 2)] * 2) for n in stages)
    try:  # a neck may skip some maps, or list them coarsest first
        (model.neck if model.with_neck else model.panoptic_head.pixel_decoder)(maps)
    except (AssertionError, IndexError, RuntimeError) as error:
        raise InputError(
            f"The neck ({type_name(neck)}) has in_channels={taken}, but the backbone's "
            f"out_indices={spec.out_indices} gives maps of {widths} channels. Change one of them."
        ) from error
    except TypeError:  # a pixel decoder that takes more than maps; the dry run will tell
        return
