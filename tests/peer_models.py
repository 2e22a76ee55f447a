"""Each code base's Swin: its weights as it saves them, and what it computes from them."""

import re

import timm
import torch
import torchvision
import transformers

from tests.helpers import NARROW, randomized
from tests.oracles import mmdet_swin

WIDTH, DEPTHS, HEADS = NARROW["embed_dims"], list(NARROW["depths"]), list(NARROW["num_heads"])
CLASSES = 5


def prefixed(weights, prefix):
    return {prefix + name: value for name, value in weights.items()}


def timm_classifier():
    model = timm.models.SwinTransformer(
        embed_dim=WIDTH, depths=DEPTHS, num_heads=HEADS, num_classes=CLASSES
    )
    return randomized(model).eval()


def torchvision_classifier():
    model = torchvision.models.SwinTransformer(
        [4, 4], WIDTH, DEPTHS, HEADS, [7, 7], num_classes=CLASSES
    )
    return randomized(model).eval()


def transformers_model(kind, **options):
    config = transformers.SwinConfig(embed_dim=WIDTH, depths=DEPTHS, num_heads=HEADS, **options)
    return randomized(kind(config)).eval()


def official_classifier():
    """timm's model, with its merges moved back to where the official code has them."""
    model = timm_classifier()

    def rename(name):
        name = re.sub(r"layers\.(\d)(?=\.downsample)", lambda m: f"layers.{int(m[1]) - 1}", name)
        return name.replace("head.fc.", "head.")

    weights = {rename(name): value for name, value in model.state_dict().items()}
    weights["layers.0.blocks.1.attn_mask"] = torch.zeros(64, 49, 49)
    weights["layers.0.blocks.1.attn.relative_position_index"] = torch.zeros(49, 49).long()
    return weights, model


def official_backbone():
    """Random weights in the official layout, and mmdet's model from mmdet's converter of them."""
    from mmdet.models.backbones.swin import swin_converter

    weights = {k: v for k, v in official_classifier()[0].items() if k.startswith(("pa", "la"))}
    weights = {k: v for k, v in weights.items() if not k.endswith(("_mask", "_index"))}
    model = mmdet_swin()
    weights |= {k: v for k, v in model.state_dict().items() if k.startswith("norm")}
    converted = {k.removeprefix("backbone."): v for k, v in swin_converter(weights).items()}
    assert not model.load_state_dict(converted, strict=False).unexpected_keys
    return weights, model
