"""Write the settings of a detector that transformers saved into the model of one of our recipes."""

from collections.abc import Mapping
from typing import Any

from swin_det.config_dicts import nested_dicts
from swin_det.errors import InputError

Settings = Mapping[str, Any]

# A file may leave out whatever has transformers' default value.
_SWIN = dict(
    embed_dim=96,
    depths=(2, 2, 6, 2),
    num_heads=(3, 6, 12, 24),
    window_size=7,
    mlp_ratio=4,
    qkv_bias=True,
    patch_size=4,
    drop_path_rate=0.1,
)
_MASK2FORMER = dict(
    feature_size=256,
    hidden_dim=256,
    mask_feature_size=256,
    encoder_layers=6,
    decoder_layers=10,
    encoder_feedforward_dim=1024,
    dim_feedforward=2048,
    num_attention_heads=8,
    num_queries=100,
)
_GROUNDING_DINO = dict(
    d_model=256,
    num_queries=900,
    num_feature_levels=4,
    max_text_len=256,
    positional_embedding_temperature=20,
    fusion_dropout=0.0,
)
_CODER = dict(layers=6, ffn_dim=2048, attention_heads=8, n_points=4)  # of its encoder and decoder
_BERT_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "max_position_embeddings",
    "type_vocab_size",
    "layer_norm_eps",
)

# The settings of which we build only the default
_FIXED_OF_SWIN = dict(
    model_type="swin",
    hidden_act="gelu",
    layer_norm_eps=1e-5,
    use_absolute_embeddings=False,
    num_channels=3,
)
_FIXED_OF_BERT = dict(model_type="bert", hidden_act="gelu", position_embedding_type="absolute")
_FIXED_OF_MASK2FORMER = dict(
    activation_function="relu",
    pre_norm=False,
    enforce_input_projection=False,
    common_stride=4,
    feature_strides=[4, 8, 16, 32],
)
_FIXED_OF_GROUNDING_DINO = dict(
    activation_function="relu",
    position_embedding_type="sine",
    two_stage=True,
    embedding_init_target=True,
    query_dim=4,
    layer_norm_eps=1e-5,
)


def _require(settings: Settings, fixed: Settings, part: str = "") -> None:
    for key, value in fixed.items():
        if settings.get(key, value) != value:
            raise InputError(
                f"it has {part}{key}={settings[key]!r}, and only {value!r} can be built"
            )


def _set_backbone(model: Any, settings: Settings) -> list[int]:
    """Return the widths of its outputs."""
    if not (given := settings.get("backbone_config")):
        raise InputError(f"its backbone is {settings.get('backbone')!r}, with no backbone_config")
    _require(given, _FIXED_OF_SWIN, "backbone_config.")
    swin: Any = {key: given.get(key, usual) for key, usual in _SWIN.items()}
    names = given.get("out_features") or [
        f"stage{n}" for n in given.get("out_indices") or [len(swin["depths"])]
    ]
    stages, width = [int(name.removeprefix("stage")) - 1 for name in names], swin.pop("embed_dim")
    model.backbone = dict(swin, type="SwinBackbone", embed_dims=width, out_indices=stages)
    return [width * 2**stage for stage in stages]


def _set_width(node: Any, width: int) -> None:
    for part in nested_dicts(node):
        part.update(
            dict.fromkeys(part.keys() & {"embed_dims", "feat_channels", "v_dim", "l_dim"}, width)
        )
        if "num_feats" in part:
            part["num_feats"] = width // 2


def set_mask2former(model: Any, settings: Settings, things: int, stuff: int) -> None:
    own = _MASK2FORMER | dict(settings)
    _require(own, _FIXED_OF_MASK2FORMER | dict(hidden_dim=own["feature_size"]))
    head = model.panoptic_head
    _set_width(head, own["feature_size"])
    head.update(
        in_channels=_set_backbone(model, own),
        out_channels=own["mask_feature_size"],
        num_queries=own["num_queries"],
    )
    encoder, decoder = head.pixel_decoder.encoder, head.transformer_decoder
    encoder.num_layers, decoder.num_layers = own["encoder_layers"], own["decoder_layers"] - 1
    encoder.layer_cfg.ffn_cfg.feedforward_channels = own["encoder_feedforward_dim"]
    decoder.layer_cfg.ffn_cfg.feedforward_channels = own["dim_feedforward"]
    for part in nested_dicts(head):
        if "num_heads" in part:
            part["num_heads"] = own["num_attention_heads"]
    for part in (head, model.panoptic_fusion_head):
        part.update(num_things_classes=things, num_stuff_classes=stuff)
    head.loss_cls.class_weight = [1.0] * (things + stuff) + head.loss_cls.class_weight[-1:]


def set_grounding_dino(model: Any, settings: Settings) -> None:
    own: Any = _GROUNDING_DINO | dict(settings)
    bert = settings.get("text_config") or {}
    _require(own, _FIXED_OF_GROUNDING_DINO)
    _require(bert, _FIXED_OF_BERT, "text_config.")
    width, levels = own["d_model"], own["num_feature_levels"]
    _set_width(model, width)
    model.update(num_queries=own["num_queries"], num_feature_levels=levels)
    model.neck.update(in_channels=_set_backbone(model, own), out_channels=width, num_outs=levels)
    model.language_model = {key: bert[key] for key in _BERT_SIZES if key in bert}
    model.positional_encoding.temperature = own["positional_embedding_temperature"]
    for name, deformable in dict(encoder="self_attn_cfg", decoder="cross_attn_cfg").items():
        coder = {key: own.get(f"{name}_{key}", usual) for key, usual in _CODER.items()}
        layer, model[name].num_layers = model[name].layer_cfg, coder["layers"]
        layer.ffn_cfg.feedforward_channels = coder["ffn_dim"]
        for key in layer.keys() - {"ffn_cfg"}:
            layer[key].num_heads = coder["attention_heads"]
        layer[deformable].update(num_levels=levels, num_points=coder["n_points"])

    # The text's layers and the fusion have half the encoder's heads, and half its hidden width.
    encoder = model.encoder
    heads = encoder.layer_cfg.self_attn_cfg.num_heads // 2
    hidden = encoder.layer_cfg.ffn_cfg.feedforward_channels // 2
    encoder.text_layer_cfg.self_attn_cfg.num_heads = heads
    encoder.text_layer_cfg.ffn_cfg.feedforward_channels = hidden
    encoder.fusion_layer_cfg.update(
        num_heads=heads, embed_dim=hidden, dropout=own["fusion_dropout"]
    )
    is_mm = own["model_type"] == "mm-grounding-dino"
    scores = dict(max_text_len=own["max_text_len"], log_scale="auto" if is_mm else None, bias=is_mm)
    model.bbox_head.update(embed_dims=width, contrastive_cfg=scores)
