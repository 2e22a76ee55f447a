# COCO instances with the published multi-scale training. Sizes are (long side, short side).
_base_ = "mmdet::_base_/datasets/coco_instance.py"

_resize = dict(
    type="RandomChoiceResize",
    scales=[(1333, short) for short in range(480, 801, 32)],
    keep_ratio=True,
)
_resize_and_crop = [
    dict(
        type="RandomChoiceResize",
        scales=[(1333, short) for short in (400, 500, 600)],
        keep_ratio=True,
    ),
    dict(
        type="RandomCrop",
        crop_type="absolute_range",
        crop_size=(384, 600),
        allow_negative_crop=True,
    ),
]
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True, with_mask=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="RandomChoice", transforms=[[_resize], [*_resize_and_crop, _resize]]),
    dict(type="PackDetInputs"),
]
del _resize, _resize_and_crop

train_dataloader = dict(dataset=dict(type="NamedCocoDataset", pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(type="NamedCocoDataset"))
test_dataloader = dict(dataset=dict(type="NamedCocoDataset"))
val_evaluator = dict(type="NamedCocoMetric")
test_evaluator = dict(type="NamedCocoMetric")
