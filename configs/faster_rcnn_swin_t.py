_base_ = ["mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", "./_base_/swin_parts.py"]

model = dict(
    type="AcceleratedFasterRCNN",
    backbone=dict(_base_.swin_t, _delete_=True),
    neck=dict(in_channels=[96, 192, 384, 768]),
)
optim_wrapper = dict(_base_.adamw, _delete_=True)
default_hooks = dict(checkpoint=dict(_base_.own_checkpoints, _delete_=True))
auto_amp = True  # mixed precision on a GPU, as the Swin authors trained; --no-amp turns it off
