# What turns a Swin-T detector's config into one for Swin V2-T.
swin_v2_t = dict(
    type="SwinV2Backbone",
    window_size=8,
    init_cfg=dict(checkpoint="hf://microsoft/swinv2-tiny-patch4-window8-256"),
)
no_decay_v2 = {
    name: dict(decay_mult=0.0) for name in ("cpb_mlp", "logit_scale", "q_bias", "v_bias")
}
