_base_ = "mmdet::_base_/models/cascade-mask-rcnn_r50_fpn.py"

model = dict(
    type="AcceleratedCascadeRCNN",
    backbone=dict(
        _delete_=True,
        type="SwinBackbone",
        arch="tiny",
        init_cfg=dict(type="Pretrained", checkpoint="hf://microsoft/swin-tiny-patch4-window7-224"),
    ),
    neck=dict(in_channels=[96, 192, 384, 768]),
    roi_head=dict(
        bbox_head=[
            dict(
                head,
                type="Shared4Conv1FCBBoxHead",
                conv_out_channels=256,
                norm_cfg=dict(type="SyncBN", requires_grad=True),
                reg_class_agnostic=False,
                reg_decoded_bbox=True,
                loss_bbox=dict(type="GIoULoss", loss_weight=10.0),
            )
            for head in _base_.model.roi_head.bbox_head
        ]
    ),
    # The authors' RPN keeps proposals that have no area, which mmdet 3 would drop.
    test_cfg=dict(rpn=dict(min_bbox_size=-1)),
)
auto_amp = True  # mixed precision on a GPU, as the Swin authors trained; --no-amp turns it off
