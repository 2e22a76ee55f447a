# Mask R-CNN for tens to a few thousand images. docs/training.md gives the reasons and the results.
_base_ = "./mask_rcnn_swin_t.py"

model = dict(
    backbone=dict(frozen_stages=1),
    rpn_head=dict(anchor_generator=dict(scales=[4, 8])),
    roi_head=dict(
        bbox_head=dict(reg_decoded_bbox=True, loss_bbox=dict(type="GIoULoss", loss_weight=5.0))
    ),
    train_cfg=dict(
        rpn_proposal=dict(nms_pre=1000, max_per_img=300), rcnn=dict(sampler=dict(num=96))
    ),
    test_cfg=dict(rpn=dict(max_per_img=500, min_bbox_size=0)),
)

train_dataloader = dict(
    batch_size=1,
    dataset=dict(
        filter_cfg=dict(filter_empty_gt=False),
        pipeline=_base_.small_set_pipeline,
    ),
)

train_cfg = dict(max_epochs=8, val_interval=2)
optim_wrapper = dict(
    optimizer=dict(lr=3e-4, fused=True),
    clip_grad=dict(max_norm=5),
    paramwise_cfg=dict(
        # Only the longest key that is part of a weight's name applies to it.
        custom_keys=dict(
            _delete_=True,
            backbone=dict(lr_mult=0.25),
            **{
                name: dict(lr_mult=0.25, decay_mult=0.0)
                for name in ("relative_position_bias_table", "absolute_pos_embed")
            },
            **{
                f"{norm}.{part}": dict(lr_mult=0.25, decay_mult=0.0)
                for norm in ("norm", "norm0", "norm1", "norm2", "norm3")
                for part in ("weight", "bias")
            },
        )
    ),
)
param_scheduler = _base_.small_set_schedule
auto_scale_lr = dict(base_batch_size=1)

# With --from. A Cascade, or a Swin of another size, then replaces the model above.
from_detector = dict(take_its_model=True, options={"optim_wrapper.optimizer.lr": 1e-4})
