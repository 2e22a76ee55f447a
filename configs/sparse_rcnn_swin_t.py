_base_ = ["mmdet::sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco.py", "./_base_/swin_parts.py"]

model = dict(
    backbone=dict(_base_.swin_t, _delete_=True),
    neck=dict(in_channels=[96, 192, 384, 768]),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=_base_.no_decay))
default_hooks = dict(checkpoint=dict(_base_.own_checkpoints, _delete_=True))
