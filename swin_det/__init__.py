"""The Swin Transformer as a backbone for MMDetection.

Importing the package loads neither torch nor mmdet. As soon as mmdet is imported, before or after,
it registers `SwinBackbone` and supplies the ops that `mmcv-lite` lacks.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from swin_det.compat.imports import explaining_missing_libraries, import_us_first
from swin_det.errors import InputError, RunError

if TYPE_CHECKING:
    from swin_det.commands.evaluate import evaluate
    from swin_det.engine.train import train
    from swin_det.inference.detections import Detections
    from swin_det.inference.detector import Detector
    from swin_det.models.block import SwinBlock, WindowAttention
    from swin_det.models.sine import SinePositionEmbedding
    from swin_det.plugin import SwinBackbone, SwinClassifier, SwinV2Backbone

__version__ = "0.2.0"
_MODULE_OF = dict(
    Detections="inference.detections",
    Detector="inference.detector",
    SinePositionEmbedding="models.sine",
    SwinBackbone="plugin",
    SwinBlock="models.block",
    SwinClassifier="plugin",
    SwinV2Backbone="plugin",
    WindowAttention="models.block",
    evaluate="commands.evaluate",
    train="engine.train",
)
__all__ = [
    "Detections",
    "Detector",
    "InputError",
    "RunError",
    "SinePositionEmbedding",
    "SwinBackbone",
    "SwinBlock",
    "SwinClassifier",
    "SwinV2Backbone",
    "WindowAttention",
    "evaluate",
    "train",
]

# `ops` and `models` need only torch, and an exported file needs neither torch nor mmdet.
if find_spec("wrapt") is not None:
    from wrapt import when_imported

    when_imported("mmengine")(lambda _: import_module("swin_det.engine.mmengine_internals"))
    when_imported("mmcv")(lambda _: import_module("swin_det.compat.mmcv_ops").supply_if_missing())
    when_imported("mmcv.ops.multi_scale_deform_attn")(
        lambda ops: import_module("swin_det.compat.deformable_attention").replace_mmcvs(ops)
    )
    when_imported("mmdet")(lambda _: import_module("swin_det.plugin"))
    when_imported("mmseg")(lambda _: import_module("swin_det.plugin"))
    import_us_first()


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'swin_det' has no attribute {name!r}")
    with explaining_missing_libraries():
        return getattr(import_module(f"swin_det.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
