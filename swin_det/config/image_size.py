"""`--image-size`: scale every size in a config's pipelines."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config

from swin_det.config_dicts import nested_dicts, type_name
from swin_det.errors import InputError
from swin_det.ops.windows import pad_amount

_BACKBONE_STRIDE = 32
_SIZES = {"scale", "scales", "img_scale", "size", "crop_size"}
_LONG_SIDES = {"max_size", "random_size_range"}


def rounded_size(cfg: Config, size: tuple[int, int]) -> tuple[int, int]:
    """Return the long and the short side, rounded up to what the config's neck needs."""
    if test_scale(cfg) is None:
        raise InputError("--image-size needs a config whose test pipeline resizes to a scale.")
    stride = canvas_stride(cfg)
    return max(size) + pad_amount(max(size), stride), min(size) + pad_amount(min(size), stride)


def set_image_size(cfg: Config, size: tuple[int, int]) -> None:
    """Test within `size`, and scale every training size, crop and canvas in proportion."""
    long_side, short_side = rounded_size(cfg, size)
    before = test_scale(cfg)
    assert before is not None
    if anchors := fixed_anchors(cfg.model):
        raise InputError(
            f"--image-size cannot scale this model's {anchors}, whose anchors are laid out for one "
            "size. Change the sizes and the anchors in the config."
        )
    scaling = _Scaling(long_side / max(before), short_side / min(before), before[0] == before[1])
    for step in {id(step): step for step in _steps(cfg)}.values():
        scaling.apply(step)


def test_scale(cfg: Config) -> tuple[int, int] | None:
    steps = nested_dicts(cfg.get("test_dataloader") or cfg.get("val_dataloader"))
    return next((step["scale"] for step in steps if _is_size(step.get("scale"))), None)


def _steps(cfg: Config) -> Iterator[dict[str, Any]]:
    loaders = [cfg.get(f"{phase}_dataloader") for phase in ("train", "val", "test")]
    switched = [hook.get("switch_pipeline") for hook in nested_dicts(cfg.get("custom_hooks"))]
    others = [cfg.get("tta_pipeline"), cfg.model.get("data_preprocessor")]
    return nested_dicts([*loaders, *switched, *others])


def fixed_anchors(model: Any) -> str | None:
    """Return the type of the model's anchors, if they are laid out for one image size."""
    for anchors in filter(None, (node.get("anchor_generator") for node in nested_dicts(model))):
        if anchors.get("centers") or type_name(anchors).endswith("SSDAnchorGenerator"):
            return type_name(anchors)
    return None


def canvas_stride(cfg: Config) -> int:
    """Return what the sides must stay multiples of. An FPN takes maps of any size. Other necks
    double theirs, and rely on a square canvas that their coarsest stride divides."""
    model, scale = cfg.model, test_scale(cfg)
    neck = next(nested_dicts(model.get("neck")), None)
    listed = (node.get("strides") for node in nested_dicts(model))
    strides = [n for each in listed if isinstance(each, list | tuple) for n in each]
    stride = max([_BACKBONE_STRIDE, *(n for n in strides if isinstance(n, int))])
    has_canvas = scale and scale[0] == scale[1] and scale[0] % stride == 0
    return stride if has_canvas and neck and type_name(neck) != "FPN" else 1


@dataclass(frozen=True)
class _Scaling:
    long: float
    short: float
    was_square: bool  # the config's test scale

    def apply(self, step: dict[str, Any]) -> None:
        for key in step.keys() & _SIZES:
            step[key] = self._sizes(step[key], step, key)
        for key in step.keys() & _LONG_SIDES:
            step[key] = _times(step[key], self.long)
        if {"width", "height"} <= step.keys():
            step["width"], step["height"] = self._pair((step["width"], step["height"]), step)
        if type_name(step) == "RandomAffine" and "border" in step:
            step["border"] = tuple(round(n * self._square) for n in step["border"])
        if type_name(step) == "BatchFixedSizePad":  # masks line up only on whole strides
            step["size"] = tuple(n + pad_amount(n, _BACKBONE_STRIDE) for n in step["size"])

    @property
    def _square(self) -> float:
        """A square canvas must hold an image that was fitted to it, upright or on its side."""
        return self.long if self.was_square else self.short

    def _sizes(self, value: Any, step: dict[str, Any], key: str) -> Any:
        is_list = isinstance(value, list | tuple)
        if key == "scales" and is_list and all(isinstance(side, int) for side in value):
            return list(_times(value, self.short))  # shortest edges
        if _is_size(value):
            return self._pair(value, step)
        if is_list and all(map(_is_size, value)):
            return [self._pair(sides, step) for sides in value]
        if isinstance(value, int):
            return _times(value, self.short)
        if value is None or all(
            isinstance(n, int | float) for n in (value if is_list else [value])
        ):
            return value  # a ratio
        raise InputError(f"--image-size cannot scale {key}={value!r} of {type_name(step)}.")

    def _pair(self, sides: Any, step: dict[str, Any]) -> tuple[int, ...]:
        if step.get("crop_type", "").startswith("relative"):
            return sides
        if step.get("crop_type") == "absolute_range":  # the range of either side
            return _times(sides, self.short)
        if sides[0] != sides[1]:
            return tuple(_times(n, self.long if n == max(sides) else self.short) for n in sides)
        if self.was_square and "Resize" in type_name(step):
            return _times(sides[0], self.long), _times(sides[0], self.short)
        return _times(sides, self._square)


def _times(value: Any, factor: float) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_times(side, factor) for side in value)
    return value and max(round(value * factor), 1)


def _is_size(value: object) -> bool:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and all(isinstance(side, int) for side in value)  # type: ignore[attr-defined]
