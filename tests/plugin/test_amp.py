import torch
from mmengine.optim import build_optim_wrapper

from swin_det.workflows.config import load_config
from tests.detectors import build_detector, labelled_batch
from tests.helpers import DEVICE


def test_layers_run_in_16_bits_while_boxes_and_losses_stay_in_32():
    cfg = load_config("demo")
    cfg.optim_wrapper.type = "MixedPrecisionOptimWrapper"
    model, seen = build_detector(cfg.model).to(DEVICE), {}
    watched = dict(
        layer=(model.neck.fpn_convs[0], 0),
        rois=(model.roi_head.bbox_roi_extractor, 1),
        box_loss=(model.rpn_head.loss_bbox, 0),
        class_loss=(model.roi_head.bbox_head.loss_cls, 0),
        mask_loss=(model.roi_head.mask_head.loss_mask, 0),
    )
    for name, (module, position) in watched.items():
        module.register_forward_pre_hook(
            lambda _, inputs, name=name, at=position: seen.update({name: inputs[at].itemsize * 8})
        )
    losses = model.train_step(labelled_batch(), build_optim_wrapper(model, cfg.optim_wrapper))
    assert seen == dict(layer=16, rois=32, box_loss=32, class_loss=32, mask_loss=32)
    assert losses["loss"].dtype == torch.float32 and losses["loss"].isfinite()
