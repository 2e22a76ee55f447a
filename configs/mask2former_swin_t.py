_base_ = [
    "mmdet::mask2former/mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco.py",
    "./_base_/swin_parts.py",
]

model = dict(
    type="AcceleratedMask2Former", backbone=dict(_base_.swin_t, _delete_=True, drop_path_rate=0.3)
)
default_hooks = dict(checkpoint=dict(_base_.own_checkpoints, _delete_=True))

# mmdet counts this schedule in steps. In epochs, it suits a data set of any size.
train_cfg = dict(_delete_=True, type="EpochBasedTrainLoop", max_epochs=50)
param_scheduler = dict(end=50, by_epoch=True, milestones=[44, 48])
log_processor = dict(by_epoch=True)
