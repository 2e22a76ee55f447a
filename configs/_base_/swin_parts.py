# Named pieces, for configs that inherit a whole detector, recipe and all, from mmdet.
custom_imports = dict(imports=["swin_det"])
auto_workers = 2  # a loader that still has mmdet's num_workers=2 follows the cores at hand

swin_t = dict(
    type="SwinBackbone",
    arch="tiny",
    drop_path_rate=0.2,
    init_cfg=dict(type="Pretrained", checkpoint="hf://microsoft/swin-tiny-patch4-window7-224"),
)
swin_l_window_12 = dict(
    type="SwinBackbone",
    arch="large",
    window_size=12,
    pretrain_img_size=384,
    drop_path_rate=0.3,
    with_cp=True,
    init_cfg=dict(
        type="Pretrained", checkpoint="hf://microsoft/swin-large-patch4-window12-384-in22k"
    ),
)
no_decay = {
    name: dict(decay_mult=0.0)
    for name in ("norm", "relative_position_bias_table", "absolute_pos_embed")
}
adamw = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=1e-4, betas=(0.9, 0.999), weight_decay=0.05),
    paramwise_cfg=dict(custom_keys=no_decay),
)
own_checkpoints = dict(type="LastAndBestHook")
small_set_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True, with_mask=True),
    dict(
        type="RandomChoiceResize",
        scales=[(1333, short) for short in range(560, 801, 80)],
        keep_ratio=True,
    ),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
small_set_schedule = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, begin=0, end=20),
    dict(type="CosineAnnealingLR", begin=0, end=8, eta_min_ratio=0.02, convert_to_iter_based=True),
]
