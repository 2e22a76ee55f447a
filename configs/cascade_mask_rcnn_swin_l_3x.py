_base_ = "./cascade_mask_rcnn_swin_t_3x.py"

model = dict(backbone=_base_.swin_l_window_12, neck=dict(in_channels=[192, 384, 768, 1536]))
