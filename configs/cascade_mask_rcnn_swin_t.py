_base_ = [
    "./_base_/cascade_mask_rcnn.py",
    "./_base_/coco.py",
    "./_base_/schedule_1x.py",
    "./_base_/runtime.py",
]

model = dict(backbone=dict(drop_path_rate=0.0))
