"""Rename the tensors of transformers' detectors to those of mmdet's classes. Pure functions."""

import re

import torch

from swin_det.weights.layouts import Weights, renamed, split_at, with_prefix

_FFN = ((r"\.fc1\.", ".ffn.layers.0.0."), (r"\.fc2\.", ".ffn.layers.1."))
_MASK2FORMER = (
    (r"^class_predictor\.", "cls_embed."),
    (r"^model\.pixel_level_module\.decoder\.", "pixel_decoder."),
    (r"\.input_projections\.(\d)\.0\.", r".input_convs.\1.conv."),
    (r"\.input_projections\.(\d)\.1\.", r".input_convs.\1.gn."),
    (r"\.adapter_1\.0\.", ".lateral_convs.0.conv."),
    (r"\.adapter_1\.1\.", ".lateral_convs.0.gn."),
    (r"\.layer_1\.0\.", ".output_convs.0.conv."),
    (r"\.layer_1\.1\.", ".output_convs.0.gn."),
    (r"\.level_embed$", ".level_encoding.weight"),
    (r"\.mask_projection\.", ".mask_feature."),
    (r"^(pixel_decoder\..*)\.self_attn_layer_norm\.", r"\1.norms.0."),
    (r"^(pixel_decoder\..*)\.final_layer_norm\.", r"\1.norms.1."),
    (r"^model\.transformer_module\.", ""),
    (r"^queries_embedder\.", "query_embed."),
    (r"^queries_features\.", "query_feat."),
    (
        r"^decoder\.mask_predictor\.mask_embedder\.(\d)\.0\.",
        lambda m: f"mask_embed.{2 * int(m[1])}.",
    ),
    (r"^decoder\.layernorm\.", "decoder.post_norm."),
    (r"^(decoder\.layers\.\d+\.(self|cross)_attn)\.", r"\1.attn."),
    (r"\.cross_attn_layer_norm\.", ".norms.0."),
    (r"\.self_attn_layer_norm\.", ".norms.1."),
    (r"\.final_layer_norm\.", ".norms.2."),
    (r"^decoder\.", "transformer_decoder."),
    *_FFN,
)
_GROUNDING_DINO = (
    (r"^model\.", ""),
    (r"^text_backbone\.", "language_model.bert."),
    (r"^text_projection\.", "text_feat_map."),
    (r"^query_position_embeddings\.", "query_embedding."),
    (r"^enc_output\.", "memory_trans_fc."),
    (r"^enc_output_norm\.", "memory_trans_norm."),
    (r"^encoder\.layers\.(\d+)\.fusion_layer\.", r"encoder.fusion_layers.\1."),
    (r"(\.|\.out_|\.values_)vision_proj\.", r"\1v_proj."),
    (r"(\.|\.out_|\.values_)text_proj\.", r"\1l_proj."),
    (r"\.layer_norm_vision\.", ".layer_norm_v."),
    (r"\.layer_norm_text\.", ".layer_norm_l."),
    (r"\.vision_param$", ".gamma_v"),
    (r"\.text_param$", ".gamma_l"),
    (r"^encoder\.layers\.(\d+)\.text_enhancer_layer\.", r"encoder.text_layers.\1."),
    (r"\.layer_norm_before\.", ".norms.0."),
    (r"\.layer_norm_after\.", ".norms.1."),
    (r"\.deformable_layer\.final_layer_norm\.", ".norms.1."),
    (r"\.deformable_layer\.", "."),
    (r"^((encoder\.text_layers|decoder\.layers)\.\d+\.self_attn)\.", r"\1.attn."),
    (r"\.encoder_attn_text\.", ".cross_attn_text.attn."),
    (r"\.attn\.(q)uery\.|\.attn\.(k)ey\.|\.attn\.(v)alue\.", r".attn.\1\2\3_proj."),
    (r"\.encoder_attn\.", ".cross_attn."),
    (r"\.self_attn_layer_norm\.", ".norms.0."),
    (r"\.encoder_attn_text_layer_norm\.", ".norms.1."),
    (r"\.encoder_attn_layer_norm\.", ".norms.2."),
    (r"\.final_layer_norm\.", ".norms.3."),
    (r"^decoder\.layer_norm\.", "decoder.norm."),
    (r"^decoder\.reference_points_head\.", "decoder.ref_point_head."),
    (r"^(decoder\.)?bbox_embed\.", "bbox_head.reg_branches."),
    (r"^(decoder\.)?class_embed\.", "bbox_head.cls_branches."),
    (r"^encoder_output_bbox_embed\.", "bbox_head.reg_branches.last."),
    (r"^encoder_output_class_embed\.", "bbox_head.cls_branches.last."),
    (r"(reg_branches\.\w+)\.layers\.(\d)\.", lambda m: f"{m[1]}.{2 * int(m[2])}."),
    *_FFN,
)
_CONSTANTS = ("criterion.empty_weight", "embeddings.position_ids")


def from_mask2former(weights: Weights) -> Weights:
    swin, others = _backbone_apart(weights, "model.pixel_level_module.encoder.")
    return swin | with_prefix(_joined_projections(renamed(others, _MASK2FORMER)), "panoptic_head.")


def from_grounding_dino(weights: Weights, stages: int, decoder_layers: int) -> Weights:
    """`stages` is the number of the backbone's outputs."""
    swin, others = _backbone_apart(weights, "model.backbone.conv_encoder.model.")

    def in_neck(found: re.Match[str]) -> str:
        level, layer = int(found[1]), ("conv", "gn")[int(found[2])]
        place = f"convs.{level}" if level < stages else f"extra_convs.{level - stages}"
        return f"neck.{place}.{layer}."

    rules = (
        *_GROUNDING_DINO,
        (r"^input_proj_vision\.(\d)\.(\d)\.", in_neck),
        (r"_branches\.last\.", f"_branches.{decoder_layers}."),
    )
    others = _joined_projections(renamed(others, rules))
    for name in [name for name in others if "_branches.0." in name]:
        for layer in range(decoder_layers + 1):  # a head that the layers share is stored once
            value = others.get(
                key := name.replace("_branches.0.", f"_branches.{layer}."), others[name]
            )
            others[key] = torch.atleast_1d(value)
    return swin | others


def _backbone_apart(weights: Weights, prefix: str) -> tuple[Weights, Weights]:
    found = split_at({k: v for k, v in weights.items() if not k.endswith(_CONSTANTS)}, prefix)
    # transformers 5 saves a classifier's last norm too, which a backbone never uses.
    swin = {name: value for name, value in found.swin.items() if not name.startswith("norm.")}
    return with_prefix(swin, "backbone."), found.others


def _joined_projections(weights: Weights) -> Weights:
    """torch's attention has one layer for queries, keys and values."""
    for name in [name for name in weights if ".attn.q_proj." in name]:
        parts = [name.replace(".q_proj.", f".{part}_proj.") for part in "qkv"]
        if all(part in weights for part in parts):
            weights[name.replace(".q_proj.", ".in_proj_")] = torch.cat(
                list(map(weights.pop, parts))
            )
    return weights
