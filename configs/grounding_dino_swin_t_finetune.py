# Grounding DINO for a small set, --from a trained one of any size. See docs/hub.md.
_base_ = [
    "mmdet::grounding_dino/grounding_dino_swin-t_finetune_16xb2_1x_coco.py",
    "./_base_/swin_parts.py",
]
load_from = None

_head = dict(_base_.model.bbox_head, _delete_=True, contrastive_cfg=dict(max_text_len=256))
del _head["num_classes"]  # no weight depends on the classes
model = dict(
    type="PromptedGroundingDINO",
    prompt=[],  # the name and the words of each class, from the data and --prompt
    language_model=dict(_delete_=True),
    backbone=dict(
        _base_.swin_t, _delete_=True, out_indices=(1, 2, 3), frozen_stages=1, init_cfg=None
    ),
    encoder=dict(num_cp=0, fusion_layer_cfg=dict(dropout=0.0)),
    bbox_head=_head,
)
del _head

train_dataloader = dict(
    batch_size=1, dataset=dict(pipeline=_base_.small_set_pipeline, return_classes=False)
)
train_dataloader["dataset"]["pipeline"][1]["with_mask"] = False
val_dataloader = _base_.val_dataloader
val_dataloader.dataset.update(
    return_classes=False,
    pipeline=[
        dict(type="LoadImageFromFile"),
        dict(type="Resize", scale=(1333, 800), keep_ratio=True),
        dict(type="PackDetInputs"),
    ],
)
test_dataloader = val_dataloader

train_cfg = dict(max_epochs=8, val_interval=2)
optim_wrapper = dict(optimizer=dict(lr=5e-5))
param_scheduler = _base_.small_set_schedule
default_hooks = dict(
    checkpoint=dict(_base_.own_checkpoints, _delete_=True), logger=dict(interval=10)
)
auto_scale_lr = dict(base_batch_size=1)
from_detector = dict(take_its_model=True)
