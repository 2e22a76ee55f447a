"""A detector's shapes, parameters and multiply-adds, part by part."""

import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from swin_det.config.loading import config_errors
from swin_det.config.parts import has_stock_swin, is_swin_variant, set_pruning, use_our_backbone
from swin_det.errors import InputError
from swin_det.models.stock_code import is_known_code
from swin_det.planning.building import build_for_inference
from swin_det.plugin.backbone import SwinBackbone

from mmdet.models.roi_heads import SparseRoIHead
from mmdet.structures import DetDataSample

_PUBLISHED_SIZE = (1280, 800)
_MAX_SIDE = 4096  # the heads are really run


@dataclass(frozen=True)
class Part:
    name: str
    parameters: int
    multiply_adds: int  # in matrix products and convolutions
    shape: tuple[int, ...] = ()  # of its output: channels, height, width


@dataclass(frozen=True)
class AttentionCost:
    """A stage's multiply-adds in attention, by the paper's two formulas."""

    windowed: int
    whole_map: int


@dataclass(frozen=True)
class Summary:
    image_size: tuple[int, int]
    parameters: int
    trainable_parameters: int
    multiply_adds: int
    parts: list[Part]
    attention: list[AttentionCost]


def summarize(cfg: Config, image_size: tuple[int, int] | None = None) -> Summary:
    """Count the config's model for one image, by default at the size of the published figures."""
    width, height = sorted(image_size or _PUBLISHED_SIZE, reverse=True)
    if width > _MAX_SIDE:
        raise InputError(f"Multiply-adds are counted for sides up to {_MAX_SIDE}, not {width}.")
    model = countable_model(cfg)
    stages = list(_backbone_parts(model.backbone, (height, width)))
    with torch.no_grad(), config_errors(f"Cannot run {cfg.filename} at {width}x{height}"):
        added = _added_part(model.backbone, stages, (height, width))
        parts = [*stages, *added, *_head_parts(model, stages[1:], (height, width))]
    spec, attention = model.backbone.spec, []
    for stage, depth in zip(stages[1:], spec.depths, strict=False):
        channels, tokens = stage.shape[0], stage.shape[1] * stage.shape[2]
        seen = (spec.window_size[0] * spec.window_size[1], tokens)
        costs = (depth * tokens * channels * (4 * channels + 2 * keys) for keys in seen)
        attention.append(AttentionCost(*costs))
    total = sum(part.multiply_adds for part in parts)
    return Summary(
        (width, height), count_parameters(model), count_trainable(model), total, parts, attention
    )


def countable_model(cfg: Config) -> Any:
    """Build the model with only the stages that run, on the back end whose products are plain."""
    cfg = deepcopy(cfg)
    backbone = cfg.model.get("backbone") or {}
    if not (has_stock_swin(cfg.model) or is_swin_variant(backbone)):
        kind = backbone.get("type")
        raise InputError(f"Only Swin detectors are described; {cfg.filename} has {kind!r}.")
    use_our_backbone(cfg.model)
    set_pruning(cfg.model, True)
    backbone["attention"] = "reference"
    return build_for_inference(cfg, cfg.filename)


def _backbone_parts(backbone: SwinBackbone, size: tuple[int, int]) -> Iterator[Part]:
    """A stage is counted with its output norm and the merge after it."""
    backbone.to("meta")
    image = torch.empty(1, backbone.spec.in_channels, *size, device="meta")
    maps, cost = _counted(backbone.patch_embed, image)
    positions = getattr(backbone, "absolute_pos_embed", torch.empty(0)).numel()
    yield Part(
        "patch embedding", count_parameters(backbone.patch_embed) + positions, cost, _chw(maps)
    )
    last = max(backbone.out_indices)
    for index, stage in enumerate(backbone.stages[: last + 1]):
        maps, cost = _counted(stage, maps)
        shape, norm = _chw(maps), getattr(backbone, f"norm{index}", nn.Identity())
        merge = stage.get_submodule("downsample") if index < last else nn.Identity()
        maps, merge_cost = _counted(merge, maps)
        yield Part(
            f"stage {index}",
            count_parameters(stage) + count_parameters(norm),
            cost + merge_cost,
            shape,
        )


def _added_part(backbone: SwinBackbone, stages: list[Part], size: tuple[int, int]) -> list[Part]:
    """Return what a subclass has outside the stages, if anything."""
    if is_known_code(type(backbone)):
        return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that its weights are not loaded
        cost = _counted(backbone, torch.empty(1, backbone.spec.in_channels, *size, device="meta"))[
            1
        ]
    parameters = count_parameters(backbone) - sum(part.parameters for part in stages)
    cost -= sum(part.multiply_adds for part in stages)
    return [Part("rest of the backbone", parameters, cost)] if parameters or cost else []


def _head_parts(model: Any, stages: list[Part], size: tuple[int, int]) -> Iterator[Part]:
    features = tuple(torch.randn(1, *stages[i].shape) for i in sorted(model.backbone.out_indices))
    rest = count_parameters(model) - count_parameters(model.backbone)
    if model.with_neck:
        features, cost = _counted(model.neck, features)
        rest -= count_parameters(model.neck)
        yield Part("neck", count_parameters(model.neck), cost)

    roi_head = getattr(model, "roi_head", None)
    if roi_head is None or isinstance(roi_head, SparseRoIHead):
        model.extract_feat = lambda images: features
        sample = DetDataSample(metainfo=dict(img_shape=size, batch_input_shape=size))
        run = partial(model, torch.zeros(1, 3, *size), [sample], mode="tensor")
        yield Part("heads", rest, _counted(run)[1])
        return
    # Untrained weights would decide the number of regions; count the most that testing allows.
    yield Part("RPN", count_parameters(model.rpn_head), _counted(model.rpn_head, features)[1])
    limits = dict(bbox=model.test_cfg.rpn.max_per_img, mask=model.test_cfg.rcnn.max_per_img)
    for kind, regions in limits.items():
        if getattr(roi_head, f"with_{kind}"):
            heads = getattr(roi_head, f"{kind}_head")
            extractor = _as_list(getattr(roi_head, f"{kind}_roi_extractor"))[0]
            region = torch.zeros(1, extractor.out_channels, *extractor.roi_layers[0].output_size)
            cost = regions * sum(_counted(head, region)[1] for head in _as_list(heads))
            yield Part(f"{kind} heads, {regions} regions", count_parameters(heads), cost)


def _counted(function: Callable[..., Any], *inputs: Any) -> tuple[Any, int]:
    """The result and its multiply-adds."""
    deformable = {torch.ops.torchvision.deform_conv2d: _deformable_operations}
    with FlopCounterMode(display=False, custom_mapping=deformable) as counter:
        result = function(*inputs)
    return result, counter.get_total_flops() // 2


def _deformable_operations(maps: Any, weight: torch.Size, *_: Any, out_shape: torch.Size) -> int:
    return 2 * out_shape.numel() * weight[1:].numel()


def _as_list(modules: nn.Module) -> list[Any]:
    return list(modules) if isinstance(modules, nn.ModuleList) else [modules]


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def count_trainable(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


def _chw(maps: Tensor) -> tuple[int, ...]:
    return (maps.shape[3], *maps.shape[1:3])
