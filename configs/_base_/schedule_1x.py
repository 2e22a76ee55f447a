# mmdet's 12 epochs, warm-up and rate steps, with the published optimizer. The rate is for batch 16.
_base_ = "mmdet::_base_/schedules/schedule_1x.py"

optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, betas=(0.9, 0.999), weight_decay=0.05),
    paramwise_cfg=dict(
        custom_keys={
            name: dict(decay_mult=0.0)
            for name in ("norm", "relative_position_bias_table", "absolute_pos_embed")
        }
    ),
)
