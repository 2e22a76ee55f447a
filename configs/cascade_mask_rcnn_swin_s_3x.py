_base_ = "./cascade_mask_rcnn_swin_t_3x.py"

model = dict(
    backbone=dict(
        arch="small",
        init_cfg=dict(checkpoint="hf://microsoft/swin-small-patch4-window7-224"),
    )
)
