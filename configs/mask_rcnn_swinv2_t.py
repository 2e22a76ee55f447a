_base_ = ["./mask_rcnn_swin_t.py", "./_base_/swin_v2.py"]

model = dict(backbone=_base_.swin_v2_t)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=_base_.no_decay_v2))
