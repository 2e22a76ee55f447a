_base_ = "mmdet::_base_/models/mask-rcnn_r50_fpn.py"

model = dict(
    type="AcceleratedMaskRCNN",
    backbone=dict(
        _delete_=True,
        type="SwinBackbone",
        arch="tiny",
        init_cfg=dict(type="Pretrained", checkpoint="hf://microsoft/swin-tiny-patch4-window7-224"),
    ),
    neck=dict(in_channels=[96, 192, 384, 768]),
    # The authors' RPN keeps proposals that have no area, which mmdet 3 would drop.
    test_cfg=dict(rpn=dict(min_bbox_size=-1)),
)
auto_amp = True  # mixed precision on a GPU, as the Swin authors trained; --no-amp turns it off
