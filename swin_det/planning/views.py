"""The views of an image that `--tta` predicts on: a config's own, or those that training had."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import product
from typing import Any, NamedTuple

from mmengine.config import Config

from swin_det.choices import Flip, View
from swin_det.config.flips import has_flips
from swin_det.config.image_size import canvas_stride, fixed_anchors, set_image_size, test_scale
from swin_det.config.loading import load_config
from swin_det.config.pixels import resizing_steps
from swin_det.config_dicts import nested_dicts, type_name
from swin_det.errors import InputError
from swin_det.ops.windows import pad_amount
from swin_det.planning.saved import RESIZING_STEPS, dataset_for_testing, drop_outside_references
from swin_det.weights.checkpoint import Checkpoint

_OTHER_SCALES = (0.75, 1.25)
_FLIPS: dict[str, Flip] = dict(horizontal=(1,), vertical=(0,), diagonal=(0, 1))
_MAX_VIEWS = 64


class Variety(NamedTuple):
    """How a run's training images varied. A view beyond that would only add mistakes."""

    short_sides: tuple[float, float] | None = (
        None  # the least and the most that they were fitted to
    )
    is_mirrored: bool = True


def variety_in_training(cfg: Config, checkpoint: Checkpoint | None = None) -> Variety:
    """Read it from the config that the weights were trained with, where that is known."""
    trained: Any = cfg
    if checkpoint and checkpoint.published:
        trained = load_config(checkpoint.published.config)
    elif checkpoint and checkpoint.config.get("train_dataloader"):
        trained = checkpoint.config
    steps = list(nested_dicts(trained.get("train_dataloader")))
    sides = [side for step in steps if "Resize" in type_name(step) for side in _short_sides(step)]
    is_mirrored = has_flips(trained) or not steps
    if checkpoint and checkpoint.record.no_flip:
        is_mirrored = False
    return Variety((min(sides), max(sides)) if sides else None, is_mirrored)


def _short_sides(step: dict[str, Any]) -> list[float]:
    sizes = step.get("scales") or step.get("scale") or []
    if isinstance(sizes, int):
        sizes = [sizes]
    elif "scales" not in step and all(isinstance(side, int) for side in sizes):  # one size
        sizes = [sizes] if sizes else []
    sides = [size if isinstance(size, int) else min(size) for size in sizes]
    return [side * ratio for side in sides for ratio in step.get("ratio_range") or [1]]


def views_of(cfg: Config, variety: Variety) -> tuple[View, ...]:
    """Return the config's own views, or else the test size and those near it that were trained."""
    views = _stated_views(cfg) if cfg.get("tta_pipeline") else _usual_views(cfg, variety)
    if variety.is_mirrored:
        return views
    return tuple(view._replace(flips=((),)) for view in views)


def _usual_views(cfg: Config, variety: Variety) -> tuple[View, ...]:
    sizes, size = [], test_scale(cfg)
    if size and variety.short_sides and not fixed_anchors(cfg.model):
        least, most = variety.short_sides
        near = [(round(factor * size[0]), round(factor * size[1])) for factor in _OTHER_SCALES]
        sizes = [each for each in near if least <= min(each) <= most]
    views: list[View] = []
    for each in (None, *sizes):
        scaled = deepcopy(cfg)
        if each:
            set_image_size(scaled, each)
        steps = resizing_steps(dataset_for_testing(scaled, cfg.filename))
        view = View(tuple(steps), ((), _FLIPS["horizontal"]))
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
