_base_ = ["mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py", "./_base_/swin_parts.py"]

model = dict(
    type="AcceleratedDINO",
    backbone=dict(_base_.swin_t, _delete_=True, out_indices=(1, 2, 3)),
    neck=dict(in_channels=[192, 384, 768]),
)

default_hooks = dict(checkpoint=dict(_base_.own_checkpoints, _delete_=True))
