"""All that the batched step reads from a model on the host, to tell when a hook changes it."""

from typing import Any

from swin_det.batched.stages import stages_of
from swin_det.models.bypass import has_global_hooks, is_wrapped

_NUMBERS = (bool, int, float)


def settings_of(model: Any) -> list[object]:
    """Return each module's numbers, hooks and tensors, and the heads' other settings.

    Two results are equal unless something has changed. It is asked at every step, so it is terse.
    """
    found: list[object] = [has_global_hooks()]
    for module in model.modules():
        found += (type(module), is_wrapped(module), len(vars(module)))
        found += [value for value in vars(module).values() if type(value) in _NUMBERS]
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                found += (tensor.data_ptr(), tensor.requires_grad, bool(tensor._backward_hooks))

    rpn, roi_head = model.rpn_head, model.roi_head
    parts = [rpn.assigner, rpn.sampler, rpn.bbox_coder]
    for stage in stages_of(roi_head):
        parts += (stage.bbox_assigner, stage.bbox_sampler)
        parts += (stage.bbox_head.bbox_coder, stage.bbox_head.loss_cls)
    for part in parts:
        values = [v for v in vars(part).values() if isinstance(v, (*_NUMBERS, list, tuple))]
        found += (type(part), repr(values))  # as text, since a list may be changed in place
    stage_weights = getattr(roi_head, "stage_loss_weights", None)
    return [*found, repr((model.train_cfg, rpn.train_cfg, roi_head.train_cfg, stage_weights))]
