# The best AP per minute from ImageNet's Swin-T. docs/training.md gives the reason for each choice.
_base_ = "./mask_rcnn_swin_t_finetune.py"

_width, _norm = 96, dict(type="GN", num_groups=8)
_stages = [  # the IoU of a positive box, and the scale of its corrections
    (0.5, [0.1, 0.1, 0.2, 0.2]),
    (0.7, [0.05, 0.05, 0.1, 0.1]),
]
_box_head, _rcnn = _base_.model.roi_head.bbox_head, _base_.model.train_cfg.rcnn

model = dict(
    type="AcceleratedCascadeRCNN",
    backbone=dict(frozen_stages=2, out_indices=(0, 1, 2), prune_unused_stages=True),
    neck=dict(in_channels=[96, 192, 384], out_channels=_width, norm_cfg=_norm),
    rpn_head=dict(
        in_channels=_width, feat_channels=_width, anchor_generator=dict(scales=[2, 4, 8])
    ),
    roi_head=dict(
        type="ContextRoIHead",
        num_stages=len(_stages),
        stage_loss_weights=[1, 0.5],
        bbox_roi_extractor=dict(out_channels=_width),
        bbox_head=[
            dict(
                _box_head,
                type="EdgeBBoxHead",
                num_shared_convs=2,
                num_shared_fcs=1,
                in_channels=_width,
                conv_out_channels=_width,
                fc_out_channels=256,
                norm_cfg=_norm,
                reg_class_agnostic=True,
                bbox_coder=dict(_box_head.bbox_coder, target_stds=stds),
            )
            for _, stds in _stages
        ],
        mask_roi_extractor=dict(out_channels=_width),
        mask_head=dict(in_channels=_width, conv_out_channels=64, norm_cfg=_norm),
    ),
    train_cfg=dict(
        rpn=dict(assigner=dict(pos_iou_thr=0.5)),
        rcnn=[
            dict(
                _rcnn,
                assigner=dict(_rcnn.assigner, pos_iou_thr=iou, neg_iou_thr=iou, min_pos_iou=iou),
                sampler=dict(_rcnn.sampler, num=64, pos_fraction=0.5),
            )
            for iou, _ in _stages
        ],
    ),
    test_cfg=dict(rpn=dict(max_per_img=128)),
)
auto_proposals = True  # --data raises them to five for each object of the fullest image
del _width, _norm, _stages, _box_head, _rcnn

train_dataloader = _base_.train_dataloader
train_dataloader.dataset.pipeline[2].scales = [(1333, short) for short in range(160, 801, 80)]
# Not PhotoMetricDistortion, which swaps channels: classes may differ by colour.
train_dataloader.dataset.pipeline.insert(3, dict(type="YOLOXHSVRandomAug"))

auto_epochs = 22  # for 64 images; --data fits the length to the size of the set
train_cfg = dict(max_epochs=auto_epochs, val_interval=auto_epochs // 4)
default_hooks = dict(checkpoint=dict(interval=auto_epochs // 4))
optim_wrapper = _base_.optim_wrapper
optim_wrapper.optimizer.update(type="MuonAdamW", lr=1e-3)
for _rule in optim_wrapper.paramwise_cfg.custom_keys.values():
    _rule.lr_mult = 0.1
del _rule
param_scheduler = [_base_.param_scheduler[0], dict(_base_.param_scheduler[1], end=auto_epochs)]

from_detector = dict(take_its_model=False, options={"optim_wrapper.optimizer.lr": 3e-4})
