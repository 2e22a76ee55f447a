_base_ = "./cascade_mask_rcnn_swin_t_3x.py"

model = dict(
    backbone=dict(
        arch="base",
        drop_path_rate=0.3,
        init_cfg=dict(checkpoint="hf://microsoft/swin-base-patch4-window7-224"),
    ),
    neck=dict(in_channels=[128, 256, 512, 1024]),
)
