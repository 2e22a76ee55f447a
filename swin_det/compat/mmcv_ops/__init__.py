"""Supply `mmcv._ext`, the compiled part of mmcv, from torchvision and torch.

Needed with mmcv-lite 2.1, where mmdet 3.3 cannot import its models without it. The functions
take the arguments that mmcv's Python wrappers pass, and fill the tensors that those allocate.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from inspect import getmembers, getmodule, isfunction
from typing import Any, NoReturn

from swin_det.compat.mmcv_ops import (
    carafe,
    deform_conv,
    focal_loss,
    nms,
    roi_align,
    roi_pool,
    small_ops,
)
from swin_det.errors import MissingOpError

_EXTENSION = "mmcv._ext"
# Each public function that these define is an op, under mmcv's name for it.
_MODULES = (carafe, deform_conv, focal_loss, nms, roi_align, roi_pool, small_ops)


def supply_if_missing() -> None:
    """Does nothing beside a compiled mmcv."""
    if _EXTENSION in sys.modules or find_spec(_EXTENSION) is not None:
        return
    # With no loader in the spec, mmengine rightly goes on reporting that mmcv is not compiled.
    module = module_from_spec(ModuleSpec(_EXTENSION, loader=None))
    for source in _MODULES:
        ops = {name: op for name, op in getmembers(source, isfunction) if getmodule(op) is source}
        vars(module).update({name: op for name, op in ops.items() if not name.startswith("_")})
    vars(module).update(__getattr__=_missing_op)
    sys.modules[_EXTENSION] = module


def is_supplied() -> bool:
    return getattr(sys.modules.get(_EXTENSION), "nms", None) is nms.nms


def _missing_op(name: str) -> Callable[..., NoReturn]:
    """mmcv looks up every op on import, so one that we lack may fail only when it is called."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise MissingOpError(name)

    return refuse
