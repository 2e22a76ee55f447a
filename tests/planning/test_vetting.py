import inspect
import re

from swin_det.planning.saved import allowed_types

from mmcv import ops
from mmdet.registry import MODELS, TASK_UTILS

RUNS_CODE = re.compile(r"(?<![.\w])(eval|exec|open)\(|from_pretrained|fromfile|import_module")


def test_no_allowed_type_evaluates_or_fetches_anything():
    registered = {}
    for registry in (MODELS.parent, TASK_UTILS, MODELS):
        registry.import_from_location()
        registered |= registry.module_dict
    from_mmcv = {name for name in allowed_types() - registered.keys() if hasattr(ops, name)}
    assert all("nms" in name or "RoI" in name for name in from_mmcv)
    branches = {"conv", "interpolation_conv", "last_conv", "dilation", "offset"}  # FPG, Cascade RPN
    assert allowed_types() - registered.keys() - from_mmcv == branches
    classes = {
        c
        for n in allowed_types() & registered.keys()
        for c in getattr(registered[n], "__mro__", ())
    }
    modules = {inspect.getmodule(c) for c in classes if c.__module__.startswith(("mmdet", "mmcv"))}
    assert [m.__name__ for m in modules if RUNS_CODE.search(inspect.getsource(m))] == []
    assert (
        not {"GLIP", "Detectron2Wrapper", "KnowledgeDistillationSingleStageDetector"}
        & allowed_types()
    )
