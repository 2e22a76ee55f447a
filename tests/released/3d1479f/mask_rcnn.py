# The work folders beside this file were trained with it. It must not change.
_base_ = "swin_det::demo.py"

model = dict(
    backbone=dict(
        embed_dims=4, depths=(2, 1, 1, 1), num_heads=(1, 1, 1, 1), mlp_ratio=1, drop_path_rate=0.2
    ),
    neck=dict(in_channels=[4, 8, 16, 32], out_channels=8),
    rpn_head=dict(in_channels=8, feat_channels=8),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=8),
        bbox_head=dict(in_channels=8, fc_out_channels=16),
        mask_roi_extractor=dict(out_channels=8),
        mask_head=dict(in_channels=8, conv_out_channels=8),
    ),
)
train_dataloader = dict(batch_size=2)
optim_wrapper = dict(optimizer=dict(lr=5e-3))
train_cfg = dict(val_interval=10)
