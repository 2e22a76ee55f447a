# Mask2Former for a small set, --from a trained one of any size. See docs/hub.md.
_base_ = "./mask2former_swin_t.py"

model = dict(backbone=dict(frozen_stages=1), data_preprocessor=dict(batch_augments=None))

train_dataloader = dict(
    batch_size=1,
    dataset=dict(filter_cfg=dict(filter_empty_gt=False), pipeline=_base_.small_set_pipeline),
)
val_dataloader = _base_.val_dataloader
val_dataloader.dataset.pipeline[0].to_float32 = False
test_dataloader = val_dataloader

train_cfg = dict(max_epochs=8, val_interval=2)
optim_wrapper = dict(optimizer=dict(lr=1e-4))
param_scheduler = _base_.small_set_schedule
default_hooks = dict(checkpoint=dict(interval=1, by_epoch=True), logger=dict(interval=10))
auto_scale_lr = dict(base_batch_size=1)
from_detector = dict(take_its_model=True)
