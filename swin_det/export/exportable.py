"""Which detectors, and which of their test pipelines, can be written as a graph."""

from typing import Any

from torch import nn

from swin_det.config_dicts import nested_dicts
from swin_det.errors import InputError
from swin_det.inference.torch_predictor.saved_model import SavedModel
from swin_det.models.block import SwinBlock, WindowAttention
from swin_det.models.bypass import is_wrapped
from swin_det.models.patches import PatchEmbedding, PatchMerging, PatchProjection
from swin_det.models.stock_code import has_stock_code, is_known_code, plain_swin_is_intact
from swin_det.models.trunk import SwinStage
from swin_det.plugin.detectors import plain_name

_ANCHORS, _CODERS = ("AnchorGenerator",), ("DeltaXYWHBBoxCoder",)
_TRUNK_STEPS = ("forward", "_embedded", "_add_positions", "_output")
_EXPORTABLE = {
    "bbox_head": ("RetinaHead", "ATSSHead"),
    "panoptic_head": (),
    "mask_head": (),
    "roi_head": ("StandardRoIHead", "CascadeRoIHead", "ContextRoIHead"),
    "": ("MaskRCNN", "FasterRCNN", "CascadeRCNN", "RetinaNet", "ATSS"),
    "neck": ("FPN",),
    "bbox_head.prior_generator": _ANCHORS,
    "bbox_head.bbox_coder": _CODERS,
    "rpn_head": ("RPNHead",),
    "rpn_head.prior_generator": _ANCHORS,
    "rpn_head.bbox_coder": _CODERS,
    "roi_head.shared_head": (),
    "roi_head.bbox_head": (
        "Shared2FCBBoxHead",
        "Shared4Conv1FCBBoxHead",
        "ConvFCBBoxHead",
        "EdgeBBoxHead",
    ),
    "roi_head.bbox_head.bbox_coder": _CODERS,
    "roi_head.mask_head": ("FCNMaskHead", "FewClassMaskHead"),
    "roi_head.bbox_roi_extractor": ("SingleRoIExtractor",),
    "roi_head.mask_roi_extractor": ("SingleRoIExtractor",),
}


def require_exportable(model: Any) -> None:
    def refuse(what: str) -> InputError:
        return InputError(
            f"{what} cannot be exported: only Mask, Faster and Cascade R-CNN, RetinaNet and ATSS "
            "can, with their usual parts. --part backbone works for any detector."
        )

    for path, kinds in _EXPORTABLE.items():
        parts = [model]
        for name in filter(None, path.split(".")):
            parts = [stage for part in parts for stage in stages_of(getattr(part, name, None))]
        for part in (part for part in parts if _kind(part) not in kinds):
            raise refuse(f"{_kind(part)} (in {_kind(model)})")
    if not model.with_neck:
        raise refuse("A detector with no neck")
    for module in model.modules():
        kind = type(module)
        if kind.__module__.startswith("mmcv.ops") and not (
            kind.__name__ == "RoIAlign" and module.aligned and module.pool_mode == "avg"
        ):
            raise refuse(kind.__name__)
        if not getattr(module, "use_sigmoid_cls", True):
            raise refuse(f"{_kind(module)} with softmax scores")
    for nms in (node["nms"] for node in nested_dicts(model.test_cfg) if "nms" in node):
        if nms.keys() - {"type", "iou_threshold"} or nms.get("type", "nms") != "nms":
            raise refuse(f"The NMS {dict(nms)}")


def require_stock_structure(trunk: Any) -> None:
    """Refuse a variant in the code that `BackboneGraph` rewrites. It calls the linear layers, the
    norms and the MLPs, so adapters on those export."""
    if not plain_swin_is_intact():
        raise InputError("The backbone's plain code has been edited, so it cannot be exported.")
    rewritten = (SwinStage, SwinBlock, WindowAttention, PatchEmbedding, PatchMerging)
    parts = {name: part for name, part in trunk.named_modules() if isinstance(part, rewritten)}
    changed = [
        f"{type(p).__name__} ({name})"
        for name, p in parts.items()
        if is_wrapped(p) or not has_stock_code(p)
    ]
    wanted = [(trunk.patch_embed.proj, PatchProjection), (trunk.patch_embed, PatchEmbedding)]
    for stage in trunk.stages:
        wanted += [
            (stage, SwinStage),
            *((block, SwinBlock) for block in getattr(stage, "blocks", ())),
        ]
    wanted += [
        (part.attn, WindowAttention) for part in parts.values() if isinstance(part, SwinBlock)
    ]
    changed += [type(part).__name__ for part, kind in wanted if not isinstance(part, kind)]
    if is_wrapped(trunk) or not all(is_known_code(getattr(trunk, name)) for name in _TRUNK_STEPS):
        changed.insert(0, type(trunk).__name__)
    if changed:
        raise InputError(
            f"{changed[0]} cannot be exported: the graph would compute the stock Swin in its "
            "place. Only a variant that wraps or replaces linear layers, norms or MLPs exports."
        )


def stages_of(part: Any) -> list[Any]:
    """A cascade has a list where the others have one part."""
    return [] if part is None else list(part) if isinstance(part, nn.ModuleList) else [part]


def has_masks(model: Any) -> bool:
    return hasattr(model, "roi_head") and model.roi_head.with_mask


def has_score_factors(model: Any) -> bool:
    return _kind(getattr(model, "bbox_head", None)) == "ATSSHead"


def _kind(part: object) -> str:
    return plain_name(type(part).__name__)


def plain_resize(saved: SavedModel) -> Any:
    """Return the test pipeline's one step, if it is a resize that a graph can do."""
    step: Any = next(iter(saved.resizing), None)
    is_plain = len(saved.resizing) == 1 and type(step).__name__ == "Resize" and step.scale
    if not (is_plain and (step.backend, step.interpolation) == ("cv2", "bilinear")):
        raise InputError(
            "--part end-to-end needs a test pipeline of one Resize to a scale, bilinear and by "
            f"cv2. This one has {resizing_of(saved)}. --part detector leaves the resizing to you."
        )
    return step


def resizing_of(saved: SavedModel) -> str:
    """Describe the test pipeline's steps, for a message."""
    return ", then ".join(map(_describe, saved.resizing)) or "no resizing"


def _describe(step: Any) -> str:
    name = type(step).__name__
    if not hasattr(step, "keep_ratio"):
        return f"a {name}"
    if not getattr(step, "scale", None):
        size = f"by a factor of {step.scale_factor}"
    elif step.keep_ratio:
        size = f"to fit {max(step.scale)}x{min(step.scale)}"
    else:
        size = "to {} wide and {} high, whatever the ratio".format(*step.scale)
    return f"a {name} ({step.interpolation}, by {step.backend}) {size}"
