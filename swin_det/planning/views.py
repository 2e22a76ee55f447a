"""The views of an image that `--tta` predicts on: a config's own, or mirrors at three scales."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import product
from typing import Any

from mmengine.config import Config

from swin_det.choices import Flip, View
from swin_det.config.image_size import canvas_stride, fixed_anchors, set_image_size, test_scale
from swin_det.config.pixels import resizing_steps
from swin_det.config_dicts import type_name
from swin_det.errors import InputError
from swin_det.ops.windows import pad_amount
from swin_det.planning.saved import RESIZING_STEPS, dataset_for_testing, drop_outside_references

SCALES = (1.0, 0.75, 1.25)
_FLIPS: dict[str, Flip] = dict(horizontal=(1,), vertical=(0,), diagonal=(0, 1))
_MAX_VIEWS = 64


def views_of(cfg: Config, no_flip: bool) -> tuple[View, ...]:
    """Return the views, with none mirrored for a detector that was trained with `--no-flip`."""
    views = _stated_views(cfg) if cfg.get("tta_pipeline") else _usual_views(cfg)
    if no_flip:
        return tuple(view._replace(flips=((),)) for view in views)
    return views


def _usual_views(cfg: Config) -> tuple[View, ...]:
    flips, size = ((), _FLIPS["horizontal"]), test_scale(cfg)
    views: list[View] = []
    for factor in SCALES[:1] if fixed_anchors(cfg.model) else SCALES:
        scaled, first = deepcopy(cfg), []
        if factor != 1 and size:
            set_image_size(scaled, (round(factor * size[0]), round(factor * size[1])))
        elif factor != 1:  # the model sees images at their own size
            first = [dict(type="Resize", scale_factor=factor, keep_ratio=True)]
        view = View((*first, *resizing_steps(dataset_for_testing(scaled, cfg.filename))), flips)
        if view not in views:  # small sizes may round to the same
            views.append(view)
    return tuple(views)


def _stated_views(cfg: Config) -> tuple[View, ...]:
    """Read mmdet's `tta_pipeline`, whose `TestTimeAug` takes each combination of its choices."""
    choices = list(_choices(deepcopy(cfg.tta_pipeline)))
    drop_outside_references(choices)
    views: list[View] = []
    for number, steps in enumerate(product(*choices), start=1):
        if number > _MAX_VIEWS:
            raise InputError(f"The config's tta_pipeline has over {_MAX_VIEWS} views. Use fewer.")
        axes: set[int] = set()
        resizing = []
        for step in steps:
            if type_name(step) == "RandomFlip":
                axes ^= set(_flip_of(step))
            elif type_name(step) in RESIZING_STEPS:
                resizing.append(_on_whole_strides(step, canvas_stride(cfg)))
            elif not type_name(step).startswith(("Load", "Pack")):
                raise InputError(
                    f"The config's tta_pipeline has the step {type_name(step)}. --tta takes only "
                    f"RandomFlip, {', '.join(RESIZING_STEPS)}, and those that load and pack."
                )
        _add(views, tuple(resizing), tuple(sorted(axes)))
    return tuple(views)


def _choices(pipeline: Any) -> Iterator[list[dict[str, Any]]]:
    """Yield the alternatives at each step."""
    try:
        for step in pipeline:
            groups = step["transforms"] if type_name(step) == "TestTimeAug" else [[step]]
            for group in groups:
                yield [dict(group[0])] + [dict(other) for other in group[1:]]
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            "The config's tta_pipeline must be a list of steps, in which the transforms of "
            "TestTimeAug are lists of one or more steps each."
        ) from error


def _flip_of(step: dict[str, Any]) -> Flip:
    direction = step.get("direction", "horizontal")
    if step.get("prob") == 0:
        return ()
    if step.get("prob") != 1 or str(direction) not in _FLIPS:
        raise InputError("A RandomFlip in tta_pipeline needs one direction, and a prob of 0 or 1.")
    return _FLIPS[direction]


def _on_whole_strides(step: dict[str, Any], stride: int) -> dict[str, Any]:
    """`--image-size` may have scaled a canvas to a size that the neck cannot take."""
    if type_name(step) == "Pad" and step.get("size"):
        return step | dict(size=tuple(side + pad_amount(side, stride) for side in step["size"]))
    return step


def _add(views: list[View], resizing: tuple[dict[str, Any], ...], flip: Flip) -> None:
    for index, view in enumerate(views):
        if view.resizing == resizing:
            views[index] = view._replace(flips=(*view.flips, flip))
            return
    views.append(View(resizing, (flip,)))
