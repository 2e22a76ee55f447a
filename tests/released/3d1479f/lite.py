# The work folder `lite` was trained with it. It must not change.
_base_ = "swin_det::mask_rcnn_swin_t_lite.py"

image_size = (256, 256)  # a variable of the config's own, as Mask2Former's configs have

model = _base_.model
model.backbone.update(
    embed_dims=4, depths=(2, 1, 2, 1), num_heads=(1, 1, 1, 1), mlp_ratio=1, init_cfg=None
)
model.neck.update(in_channels=[4, 8, 16], out_channels=16)
model.rpn_head.update(in_channels=16, feat_channels=8)
model.roi_head.bbox_roi_extractor.out_channels = 16
model.roi_head.mask_roi_extractor.out_channels = 16
for _head in model.roi_head.bbox_head:
    _head.update(in_channels=16, conv_out_channels=8, fc_out_channels=8, num_shared_convs=1)
del _head
model.roi_head.mask_head.update(in_channels=16, conv_out_channels=8, num_convs=1)
model.test_cfg.rpn.max_per_img = 8
model.test_cfg.rcnn.max_per_img = 20

train_dataloader = _base_.train_dataloader
train_dataloader.update(num_workers=0, persistent_workers=False)
train_dataloader.dataset.pipeline[2].scales = [(96, 80), (96, 96)]
val_dataloader = _base_.val_dataloader
val_dataloader.update(num_workers=0, persistent_workers=False)
val_dataloader.dataset.pipeline[1].scale = (96, 96)
test_dataloader = val_dataloader
